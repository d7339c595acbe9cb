"""`ddpx.capture` works with no back end of ddpx's, and turns itself off on a Python that it does not know."""

import sys
import threading
import types
from collections import UserDict

import numpy as np
import pytest
import torch

from ddpx.capture import cpython
from ddpx.capture.arguments import named_leaves
from ddpx.capture.cpython import self_test
from ddpx.capture.observer.instructions import Handlers
from tests.cli.commands import run
from tests.harness import ROOT, run_processes
from tests.replay import toy

pytestmark = pytest.mark.eager

WITH_THE_TOY = """
import sys
from tests.replay import cases
wrong, replayed = cases.compare(range(60), with_toy=True)
assert not wrong and replayed > 20, (wrong, replayed)
assert not [name for name in sys.modules if name.startswith(("torch_xla", "ddpx.backends.xla.runtime.lazy"))]
"""


def test_generated_steps_replay_on_plain_tensors_with_no_torch_xla_imported():
    run(sys.executable, "-c", WITH_THE_TOY, cwd=ROOT)


def results(step, change, replay="auto"):
    compiled, found = toy.compile(step, replay), []
    for index in range(12):
        change(index)
        found.append(compiled(torch.ones(2) * index, index).tolist())
    return found, compiled.stats


def test_a_frame_is_followed_after_a_recursive_call_has_returned():
    class Settings:
        pass

    settings = Settings()

    def scale(depth):
        return scale(depth - 1) * settings.scale if depth else 1.0

    def change(index):
        settings.scale = 2.0 if index < 6 else 3.0

    found, stats = results(lambda x, index: x * scale(1) + index, change)
    assert found == [[index * (3.0 if index < 6 else 4.0)] * 2 for index in range(12)]
    assert stats.calls["replayed"] >= 6


# Statements whose opcodes differ between versions. Each sets `n` from `state`, which changes at call 6.
STATEMENTS = [
    "n = len(f'{state.items}')",
    "n = len(f'{state.items!r:>2}')",
    "n = len(f'{1:{state.value}}')",
    "n = sum(state.items[1:]) + sum(state.items[state.value :])",
    "n = sorted([1, 2], reverse=state.value > 1)[0]",
    "n = max(*state.items, **{'key': abs})",
    "n = 1 + any(each > 1 for each in state.items)",
    "n = len({each: 0 for each in state.items}) + len({*state.items}) * +state.value",
    "n = 1 if not state.items[2:] else 2",
    "n = 1 if state.double < 1.5 else 2",
    "n = 1 if index * state.double < 1e9 and index is not None else 2; n *= state.value",
    "n = state.value + (index - index is zero)",
    "with lock: n = state.value",
]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_statement_is_replayed_and_sees_a_change(statement):
    state = types.SimpleNamespace(items=[])
    space = {"state": state, "lock": threading.Lock(), "zero": 0}
    exec(f"def step(x, index):\n    {statement}\n    return x * n", space)

    def change(index):
        state.value, state.items[:] = (1, [0, 1]) if index < 6 else (2, [0, 1, 3])
        state.double = np.float64(state.value)

    found, stats = results(space["step"], change)
    assert found == results(space["step"], change, replay=False)[0]
    assert found[5][0] / 5 != found[11][0] / 11 and stats.calls["replayed"] >= 5


def test_arguments_are_named_in_any_container():
    batch = types.SimpleNamespace(pair=(1, [2]), proxy=types.MappingProxyType({"ids": 3, 4: UserDict(a=5)}))
    batch.itself = batch
    assert list(named_leaves({"batch": batch}).items()) == [
        ("batch.pair[0]", 1),
        ("batch.pair[1][0]", 2),
        ('batch.proxy["ids"]', 3),
        ('batch.proxy[4]["a"]', 5),
    ]


def test_a_hint_does_not_name_what_a_library_keeps_private():
    library = {"__name__": "library.loops", "state": types.SimpleNamespace(_current="")}
    exec(
        compile("def log(): return len(state._current)", f"{torch.__path__[0]}/../library.py", "exec"),
        library,
    )

    def change(index):
        library["state"]._current += "a"

    reason = results(lambda x, index: x * library["log"](), change)[1].not_replayed["toy step"]
    assert "internal state of library" in reason and "_current" not in reason


def with_a_fault(index, faults):
    setattr(*faults[index])
    self_test.failure.cache_clear()
    found, stats = results(lambda x, index: x + index, lambda index: None)
    assert found == [[2.0 * index] * 2 for index in range(12)] and not stats.calls["replayed"]
    return stats.not_replayed["toy step"]


def faulty_builds(index):
    python = cpython.PYTHON
    offsets = [(python, name, getattr(python, name) + 8) for name in ("INNER_FRAME", "LOCALS", "REFERENT")]
    return with_a_fault(index, [*offsets, (sys, "gettotalrefcount", None), (cpython, "VERSIONS", {})])


def test_a_failed_self_test_turns_replay_off_and_says_so_once():
    reasons = ["self-test (frames)", "self-test (frames)", "self-test (proxies)", "debug", "only in CPython"]
    for reason, outcome in zip(reasons, run_processes(faulty_builds, [{}] * len(reasons)), strict=True):
        assert outcome.exit_code == 0, outcome.error or outcome.output
        assert reason in outcome.result and outcome.output.count(outcome.result) == 1


@pytest.mark.parametrize("version", cpython.VERSIONS.values())
def test_each_opcode_has_a_handler(version):
    assert all(hasattr(Handlers, operation) for operation in version.OPERATIONS.values())
