"""What is particular to CUDA graphs, on a stand-in: addresses, memory, and going without."""

import pytest
import torch
from torch import nn

import ddpx
from ddpx.backends.native.capture import cuda_graphs, self_test
from ddpx.collectives import job
from tests.harness import assert_close
from tests.lightning.modules import trainer
from tests.native.cuda_stand_in import StandIn
from tests.native.test_replay import notices, plain_loop
from tests.native.test_trainer import Blocks
from tests.scenarios import scenarios

pytestmark = [pytest.mark.eager, pytest.mark.parametrize("backend", ["graphs"], indirect=True)]


def pool():
    return job.current().backend.runtime.pool


def accumulation_copies_no_gradient_in():
    fitter, moving = trainer({}, 1, accumulate_grad_batches=3, limit_val_batches=0), []
    capture = cuda_graphs.Captured.__init__
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(
            cuda_graphs.Captured, "__init__", lambda *args: moving.append(len(args[4])) or capture(*args)
        )
        fitter.fit(Blocks())
    # One graph for each phase, and only the batch's two tensors move.
    assert len(moving) == 3 and max(moving) <= 2 and fitter.strategy.report()["cuda_graph_calls"] >= 24, (
        moving
    )


def graphs_of_many_shapes_share_their_memory():
    layer = nn.Linear(4, 71)
    step = ddpx.compile(torch.no_grad()(lambda rows: layer(rows.sum(0, keepdim=True)).tanh().sum()))
    batches, captures = [torch.randn(1 + index % 6, 4) for index in range(60)], pool().driver.captures
    assert_close([step(each) for each in batches], [step.__wrapped__(each) for each in batches], 0)
    assert pool().driver.captures - captures == 6
    assert [len(block) for block, _ in pool().driver.blocks].count(4 * 71) == 2


def inputs_that_alias_and_move_are_not_copied():
    def step(whole, part):
        part.mul_(2)
        return whole.sum()

    compiled, wholes = ddpx.compile(step), [torch.ones(4) for _ in range(12)]
    assert [compiled(each, each[:2]).item() for each in wholes] == [6] * 12


def batches_are_prefetched_as_lightning_would_move_them():
    class Packed(Blocks):
        def training_step(self, batch):
            return self.loss(batch["pair"])

    packed, moved = nn.utils.rnn.pack_sequence([torch.ones(2)]), []
    batch = {"pair": (torch.ones(2, 8), torch.zeros(2).long()), "packed": packed, "name": "text"}
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(job.current().backend, "prefetch", lambda each: moved.append(each.shape) or each)
        trainer({}, 1, limit_val_batches=0).fit(Packed(), iter([batch]))
    assert moved == [(2, 8), (2,)]


def without_room_a_step_is_replayed_without_graphs():
    said, launches = notices(), pool().driver.replays
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(pool().driver, "room", False)
        (expected, _), (actual, replays) = plain_loop(False), plain_loop("auto")
    assert_close(actual, expected, 0)
    assert replays == 13 and pool().driver.replays == launches and not pool().programs
    assert len(said) == 1 and "without CUDA graphs, since their memory" in said[0]


def a_driver_that_fails_its_test_is_not_used():
    class Stale(StandIn):
        def capture(self, launch):
            super().capture(launch)
            return lambda: None

    class Broken(StandIn):
        def capture(self, launch):
            raise RuntimeError("operation not permitted when stream is capturing")

    state, cpu = torch.get_rng_state(), torch.device("cpu")
    assert self_test.failure(StandIn(), cpu) is None
    assert "other numbers" in self_test.failure(Stale(), cpu) and self_test.failure(Broken(), cpu)
    assert torch.equal(torch.get_rng_state(), state)


def run(name):
    globals()[name]()


test_on_a_stand_in = scenarios(
    run,
    [
        "accumulation_copies_no_gradient_in",
        "graphs_of_many_shapes_share_their_memory",
        "inputs_that_alias_and_move_are_not_copied",
        "batches_are_prefetched_as_lightning_would_move_them",
        "without_room_a_step_is_replayed_without_graphs",
        "a_driver_that_fails_its_test_is_not_used",
    ],
)
