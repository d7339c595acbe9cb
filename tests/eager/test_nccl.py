"""The CUDA transport, on a stand-in for NCCL."""

import collections
import os
import random
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpx
from ddpx.collectives import job
from ddpx.collectives.channel import Channel
from ddpx.collectives.history import CallHistory
from tests.collectives import contract
from tests.collectives.test_faults import LONG, assert_errors
from tests.eager import nccl_stand_in
from tests.eager.nccl_stand_in import Communicator, Work
from tests.harness import assert_close, environments, init, run_processes, run_ranks, show

pytestmark = pytest.mark.eager


def launches():
    return [name for event, name in Communicator.log if event == "launch"]


def odd_layouts(world, rank):
    lone = torch.full((1, 5), rank + 1.0)[:, 0]
    assert lone.stride() == (5,) and world.all_gather(lone).flatten().tolist() == list(
        range(1, world.size + 1)
    )
    assert world.broadcast(lone).item() == 1
    assert world.all_gather(torch.tensor([1j]).conj()).flatten().tolist() == [-1j] * world.size


def every_call(rank):
    world = nccl_stand_in.use()
    for case in contract.CASES:
        result = contract.call(case, world, contract.values(case, rank, 2))
        assert_close(result, contract.expected(case, rank, 2), 0)
    assert len(launches()) == 42  # The other 10 are reductions that NCCL lacks, and go through the host.
    assert world.exchange(torch.ones(2 * rank), [rank] * 2, [0, 1]).tolist() == [1]
    odd_layouts(world, rank)


def test_every_collective_gives_the_exact_values():
    run_ranks(every_call, 2)


def on_the_host(rank):
    odd_layouts(job.current().world, rank)


def test_a_strided_tensor_of_one_element_travels_over_gloo_too():
    run_ranks(on_the_host, 3)


@pytest.mark.parametrize("seed", range(20))
def test_any_sequence_that_repeats_is_predicted_from_its_third_round(seed):
    draw, history = random.Random(seed), CallHistory()
    step = [draw.choice("abc") for _ in range(draw.randrange(1, 200))]
    for call in [draw.choice("abcd") for _ in range(50)] + step * 2:
        history.add(call)
    missed = 0
    for call in step * 200:
        missed += history.expected != call
        history.add(call)
    assert missed <= 1


# Counts


def count_host_exchanges():
    exchanges, finish = [], Channel._finish
    Channel._finish = lambda self, wait, *rest, **more: (
        exchanges.append(wait) or finish(self, wait, *rest, **more)
    )
    return exchanges


BLOCKS = 4


class Block(nn.Sequential):
    """As T5's do, the first makes a bias that the others pass on."""

    def forward(self, hidden, bias):
        hidden = super().forward(hidden)
        bias = hidden.mean() if bias is None else bias
        return hidden + bias, bias


class Blocks(nn.ModuleList):
    is_reentrant = False

    def forward(self, hidden):
        bias = None
        for block in self:
            if self.is_reentrant:
                hidden, _ = checkpoint(block, hidden.requires_grad_(), None, use_reentrant=True)
            else:
                hidden, bias = block(hidden, bias)
        return hidden


def blocks(norm):
    torch.manual_seed(0)
    return Blocks(Block(norm(7), nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 7)) for _ in range(BLOCKS))


def train(rank, norm, autocast, **options):
    """The weights after five steps, and the last step's launches and exchanges on the host."""
    model = ddpx.DistributedDataParallel(blocks(norm), **options)
    optimizer, exchanges = torch.optim.SGD(model.parameters(), 0.1), count_host_exchanges()
    for step in range(5):
        exchanges.clear(), Communicator.log.clear()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.linspace(-1, rank + step, 21).view(3, 7)).float().square().mean()
        loss.backward()
        assert not Work.alive
        optimizer.step()
        optimizer.zero_grad()
    log, count = list(Communicator.log), len(exchanges)
    return [each.detach().cpu() for each in model.parameters()], log, count


def counted(rank):
    cases = {
        "sharded": (nn.LayerNorm, False, {"fsdp": True}),
        "mixed": (nn.LayerNorm, True, {"fsdp": True}),
        "recomputed": (nn.LayerNorm, True, {"fsdp": True, "activation_checkpointing": True}),
        "buckets": (nn.SyncBatchNorm, False, {"bucket_cap_mb": 400 / 2**20}),
    }
    expected = {name: train(rank, norm, autocast)[0] for name, (norm, autocast, _) in cases.items()}
    nccl_stand_in.use()
    init(LONG)  # Batch norm takes the run's group, which has the transport that it was made with.
    Communicator.is_lagging = True
    found = {
        name: train(rank, norm, autocast, **options) for name, (norm, autocast, options) in cases.items()
    }
    Blocks.is_reentrant = True
    found["reentrant"] = train(rank, nn.LayerNorm, False, fsdp=True)
    expected["reentrant"] = train(rank, nn.LayerNorm, False)[0]
    Communicator.is_lagging = False
    return expected, found


@pytest.fixture(scope="module")
def runs():
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("tests.harness.BACKEND", "eager")
        return run_ranks(counted, 2)[1]


@pytest.mark.parametrize("name", ["sharded", "mixed", "recomputed", "reentrant"])
def test_a_sharded_block_is_one_gather_a_pass_and_one_reduce_scatter(runs, name):
    expected, (weights, log, exchanges) = runs[0][name], runs[1][name]
    assert_close(weights, expected, 1e-6)
    counts = collections.Counter(call for event, call in log if event == "launch")
    assert (counts, exchanges) == ({"_allgather_base": 2 * BLOCKS, "_reduce_scatter_base": BLOCKS}, 0)
    if name == "reentrant":
        return
    # G and R are launches, g and r the waits for them. Each block's gather starts before its turn.
    letters = {"_allgather_base": "g", "_reduce_scatter_base": "r"}
    order = "".join(letters[call].upper() if event == "launch" else letters[call] for event, call in log)
    assert order == "GGgGgGgg" + "GGg" + "GRg" + "GRrg" + "Rrg" + "Rrr"


def test_buckets_and_synchronized_batch_norm_meet_on_the_host_at_most_twice_a_step(runs):
    expected, (weights, log, exchanges) = runs[0]["buckets"], runs[1]["buckets"]
    assert_close(weights, expected, 1e-6)
    assert len(log) > 2 * 3 * BLOCKS and exchanges <= 2


# Faults


def mismatched(rank):
    nccl_stand_in.use().all_reduce(torch.ones(2, 3).T if rank else torch.ones(2, 3))


def test_calls_that_differ_are_named_before_any_data_moves():
    outcomes = run_processes(mismatched, environments(2), join=True)
    assert_errors(outcomes, [0, 1], r"rank 0: .*\(2, 3\) on the GPU.*rank 1: .*\(3, 2\) on the GPU")


def departs_from_the_routine(rank, fault, then):
    job._STUCK_SECONDS, world = 1, nccl_stand_in.use()
    for size in (2, 3) * 4:
        world.all_reduce(torch.ones(size))
    init(3 if fault == "sleeps" else LONG)
    while world.transport.blocked_since():
        time.sleep(0.01)
    before = len(launches())
    Communicator.host_runs_ahead = Communicator.is_lagging = True
    if rank == 1:
        if fault == "raises":
            raise ValueError("a bad sample")
        try:
            calls = {"skips": lambda: world.all_reduce(torch.ones(3)), "meets": world.barrier}
            calls.get(fault, lambda: time.sleep(LONG * (fault == "sleeps")))()
        finally:
            assert len(launches()) == before
        return
    world.all_reduce(torch.ones(2))
    {"reads": lambda: time.sleep(LONG), "meets": world.barrier, "ends": lambda: None}[then]()


PREDICTED = r"rank [02]: all_reduce\(sum\) of float32 \(2,\) on the GPU"


@pytest.mark.parametrize(
    ("fault", "then", "cause"),
    [
        ("skips", "reads", rf"rank 1: all_reduce\(sum\) of float32 \(3,\).*{PREDICTED}"),
        ("meets", "meets", r"ranks 0, 2: all_reduce\(sum\) of float32 \(2,\).*rank 1: barrier"),
        ("raises", "reads", "a bad sample"),
        ("sleeps", "reads", "after 3 s, rank 1 had not called it"),
        ("ends", "reads", "rank 1 has exited without calling it"),
        ("ends", "ends", "rank 1 has exited without calling it"),
    ],
)
def test_a_rank_that_departs_from_the_predicted_calls_is_named(fault, then, cause):
    """A read is a wait for the GPU, which only the end of the process can cut short."""
    outcomes = run_processes(
        departs_from_the_routine, environments(3), fault, then, join=True, wait_for=[0, 2], deadline=60
    )
    for outcome in outcomes[::2]:
        assert outcome.exit_code == 1 and re.search(f"(?s)DDPXError: .*{cause}", outcome.output), show(
            outcomes
        )


def never_starts(rank, fault):
    def connect(*_):
        if fault == "refused":
            raise dist.DistBackendError("NCCL error: unhandled system error")
        if fault == "dies" and rank == 1:
            os._exit(9)
        time.sleep(LONG)

    job._STUCK_SECONDS, world = 1, nccl_stand_in.use(connect)
    init(3 if fault == "silent" else LONG)
    world.all_reduce(torch.ones(2))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("silent", "after 3 s, .*NCCL_DEBUG=INFO.*NCCL_SOCKET_IFNAME"),
        ("refused", "NCCL_SOCKET_IFNAME.*unhandled system error"),
        ("dies", "rank 1 died"),
    ],
)
def test_nccls_start_has_a_deadline(fault, cause):
    outcomes = run_processes(never_starts, environments(2), fault, join=True)
    assert outcomes[0].exit_code == 1 and re.search(f"(?s){cause}", outcomes[0].output), show(outcomes)
