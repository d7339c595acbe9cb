"""`ddpx.capture` works with no back end of ddpx's, and turns itself off on a Python that it does not know."""

import sys
import types

import pytest
import torch

from ddpx.capture import cpython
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
