"""A change within torch ends a replay, and a failed check stops the run on any rank."""

import functools

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint

import ddpx
from ddpx import trace
from ddpx.capture import recordings
from ddpx.patches import Changes
from tests.harness import run_ranks
from tests.lightning.modules import Classifier, loader, trainer


def a_function_that_functional_calls(changes, weight):
    changes.set(torch, "relu", lambda x: x * 3)


def a_method_that_functional_calls(changes, weight):
    changes.set(torch.Tensor, "tanh", lambda x: x * 3)


def a_kernel(changes, weight):
    changes.callback((library := torch.library.Library("aten", "IMPL"))._destroy)
    library.impl("cos", lambda x: x * 3, "AutogradXLA")


def a_kernel_of_a_custom_operator(changes, weight):
    doubled.register_kernel(None, lambda x: x * 3)
    changes.callback(doubled.register_kernel, None, lambda x: x * 2)


def a_hook_on_the_accumulator(changes, weight):
    node = torch.autograd.graph.get_gradient_edge(weight).node
    handle = node.register_prehook(lambda gradients: (gradients[0] * 3,))
    changes.callback(lambda: (node, handle.remove()))


CHANGES = [
    a_function_that_functional_calls,
    a_method_that_functional_calls,
    a_kernel,
    a_kernel_of_a_custom_operator,
    a_hook_on_the_accumulator,
]


def gradients(change, mode):
    """With the change in force from step 6 to step 11."""
    weight, x = (torch.ones(2).to("xla") for _ in range(2))
    replays, results = [], []

    def step(x):
        trace.on_replay(lambda: replays.append(None))
        weight.grad = None
        scale = doubled(x) if change is a_kernel_of_a_custom_operator else x
        (F.tanh(F.relu(weight * scale)).cos()).sum().backward()
        return weight.grad.sum()

    compiled = ddpx.compile(step, replay=mode)
    weight.requires_grad_()
    for is_changed in (False, True, False):
        with Changes() as changes:
            if is_changed:
                change(changes, weight)
            results += [compiled(x).item() for _ in range(6)]
    return results, len(replays)


def within_torch(rank):
    global doubled

    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    return {change: (gradients(change, "auto"), gradients(change, False)) for change in CHANGES}


@functools.cache
def outcomes():
    return run_ranks(within_torch, 1)[0]


@pytest.mark.parametrize("change", CHANGES)
def test_replay_notices(change):
    (results, replays), (traced, _) = outcomes()[change]
    assert results == traced and traced[0] != traced[6]
    assert replays or change is a_kernel_of_a_custom_operator


def fails_a_check(rank):
    # ddpx's own code is not observed, so a fault in it is what the checks are for.
    recordings.FIRST_CHECK, hidden = 2, {"__name__": "ddpx.backends.xla.faulty", "scale": 1.0}
    scaled = eval("lambda x: x * scale", hidden)

    class Faulty(Classifier):
        def training_step(self, batch, batch_idx):
            return scaled(self.loss(batch))

        def on_train_batch_start(self, batch, batch_idx):
            hidden["scale"] = 0.5 if rank == 1 and batch_idx >= 10 else 1.0

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    fitter = trainer({}, callbacks=[saver], enable_checkpointing=True)
    with pytest.raises(ddpx.DDPXError, match=r"from step 6 on.*known to be good is \S*step=6\.ckpt"):
        fitter.fit(Faulty(), loader(8 * 24))


def test_a_failed_check_on_rank_one_stops_the_run_and_names_a_good_checkpoint():
    run_ranks(fails_a_check, 2, join=False)
