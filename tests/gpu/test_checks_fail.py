"""Each of the suite's checks fails when the thing that it checks is broken."""

import signal
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.gpu.pool import Exit, Outcome, Task
from benchmarks.gpu.session import FAIL, PASS
from tests.gpu import contract, faults, recipes, training
from tests.gpu.training import Setup
from tests.harness import run_ranks

EAGER = Setup("eager", 1, "cpu")
_CLIP = "ddpx.optim.updates.clip"
# The check, what to replace in ddpx, the replacement, and what the check must then say.
BREAKAGES = {
    "no clipping": (contract.like_pytorch, _CLIP, None, "is allowed"),
    "no clipping under ZeRO": (partial(contract.like_pytorch, zero=True), _CLIP, None, "is allowed"),
    "no clipping under FSDP": (partial(contract.like_pytorch, fsdp=True), _CLIP, None, "is allowed"),
    "no clipping in float16": (partial(contract.like_pytorch, precision="16-mixed"), _CLIP, None, "allowed"),
    "no autocast": (
        partial(contract.like_pytorch, precision="bf16-mixed"),
        "ddpx.lightning.precision.MixedBfloat16.autocast_context_manager",
        lambda self: torch.autocast("cpu", enabled=False),
        "computed in torch.float32",
    ),
    "no optimizer state": (contract.resume, "ddpx.DDPXStrategy.load_optimizer_state_dict", None, "off by"),
    "no generator state": (contract.resume, "ddpx.lightning.session.Session.resume", None, "off by"),
    "SIGTERM ignored": (
        contract.preemption,
        "ddpx.lightning.preemption.Preemption._stop_if_agreed",
        None,
        "went on to its end",
    ),
    "a wrong collective": (
        contract.collectives,
        "ddpx.collectives.group.Group.all_to_all",
        lambda self, tensor: tensor + 1,
        "all_to_all: rank 0: got",
    ),
}


def complaint(check, setup):
    try:
        return f"It passed: {check(setup)}"
    except AssertionError as error:
        return str(error)


def complaints(_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    found = {}
    for name, (check, target, replacement, _) in BREAKAGES.items():
        with mock.patch(target, replacement or (lambda *_, **__: None)):
            found[name] = complaint(check, EAGER)
    return found


@pytest.fixture(scope="module")
def shared():
    return {}


@pytest.mark.parametrize("name", BREAKAGES)
@pytest.mark.eager
def test_a_broken_ddpx_is_found(shared, name):
    if not shared:
        shared.update(*run_ranks(complaints, 1, join=False))
    assert BREAKAGES[name][-1] in shared[name]


def with_a_changing_graph(_):
    step = training.Model.training_step

    def training_step(self, batch):
        return step(self, (batch[0].exp().log() if self.global_step == 4 else batch[0], batch[1]))

    with mock.patch.object(training.Model, "training_step", training_step):
        return complaint(contract.like_pytorch, Setup("xla", 1, "cpu"))


def without_a_cache(_):
    with mock.patch.dict("os.environ", DDPX_CACHE_DIR="none", RANK="", WORLD_SIZE="", LOCAL_RANK=""):
        return complaint(contract.compile_cache, Setup("xla", 1, "cpu"))


@pytest.mark.parametrize(
    ("broken", "expected"), [(with_a_changing_graph, "2 graph"), (without_a_cache, "compiled again")]
)
@pytest.mark.slow
def test_a_second_compile_is_found(broken, expected):
    (found,) = run_ranks(broken, 1, join=False)
    assert expected in found and "It passed" not in found


@pytest.mark.eager
def test_the_reference_clips_some_steps_and_not_others():
    """Were all clipped, a sum of the ranks' gradients would pass for their mean."""
    norms, clip = [], torch.nn.utils.clip_grad_norm_
    with mock.patch("torch.nn.utils.clip_grad_norm_", lambda *args: norms.append(clip(*args))):
        training.reference_weights(Setup("eager", 2, "cpu"), "32-true")
    assert 1.05 * min(norms) < training.CLIP_NORM < max(norms) / 1.05, norms


@pytest.mark.parametrize(
    ("first", "state", "verdict"),
    [
        (Exit(1, error="ddpx.errors.DDPXError: a call failed: rank 1 died"), {}, PASS),
        (Exit(1, log="ddpx.DDPXError: Rank 0 gave up waiting for its device: rank 1 died"), {}, PASS),
        (Exit(-9, error="ddpx.errors.DDPXError: rank 1 died"), {"hung_after": 9}, FAIL),
        (Exit(-6, error="ddpx.errors.DDPXError: rank 1 died"), {}, FAIL),
        (Exit(1, error="ddpx.errors.DDPXError: a call failed on rank 0"), {}, FAIL),
        (Exit(1, error="RuntimeError: NCCL lost rank 1"), {}, FAIL),
        (Exit(0), {}, FAIL),
    ],
)
@pytest.mark.eager
def test_a_fault_must_end_in_an_error_that_names_the_rank(first, state, verdict):
    task = Task(name="fault", function=int)
    assert faults.judge(Outcome(task, [first, Exit(-9, log=faults.MARK)], **state))[0] == verdict
    assert faults.judge(Outcome(task, [first, Exit(1, error="No NCCL")], **state))[0] == FAIL


@pytest.mark.parametrize(
    ("device", "loss", "accuracy", "expected"),
    [("cpu", 0.2, 0.99, "it ran on"), ("gpu", None, 0.99, "loss is None"), ("gpu", 2.0, 0.5, "50.0%")],
)
@pytest.mark.eager
def test_a_recipe_must_learn_on_its_device(device, loss, accuracy, expected):
    metrics = {"val/loss": loss, "val/accuracy": accuracy}
    summary = {"device": device, "steps": 1, "report": {"backend": "eager"}, "metrics": metrics}
    with pytest.raises(AssertionError, match=expected):
        recipes.judged(summary, Setup("eager", 1, "gpu"), "digits")
