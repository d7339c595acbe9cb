"""Large tensors among the ranks of one host: gloo's results, gloo's errors, and nothing left behind."""

import os
import signal
from pathlib import Path

import pytest
import torch

from ddpx.collectives import job, shared_memory
from ddpx.transport import COMBINE
from tests.harness import environments, init, run_processes, show

pytestmark = pytest.mark.eager
RANKS = 3


def values(rank, dtype, *shape):
    return torch.randint(-5, 6, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def check_collectives(channel):
    # Several rounds, the last a short one, in parts of unequal length.
    for dtype, op, length in [
        (torch.float32, "sum", 3_500_003),
        (torch.bfloat16, "max", 200_000),
        (torch.bool, "sum", 300_001),
    ]:
        everyones = [values(rank, dtype, channel.size, length) for rank in channel.ranks]
        expected = everyones[0]
        for each in everyones[1:]:
            expected = COMBINE[op](expected, each)
        own = everyones[channel.index]
        channel.all_reduce("apart", own[0], result := torch.empty_like(own[0]), op)
        assert result.equal(expected[0])
        channel.all_reduce("in place", result.copy_(own[1]), result, op)
        assert result.equal(expected[1])
        channel.reduce_scatter("scattered", own, result, op)
        assert result.equal(expected[channel.index])
        channel.all_gather("gathered", own[0], result := torch.empty_like(own))
        assert result.equal(torch.stack([each[0] for each in everyones]))


def mapped():
    return Path("/proc/self/maps").read_text().count("/memfd:ddpx-")


def share_then_lose_a_rank(rank):
    init(600)
    check_collectives(world := job.current().channel(tuple(range(RANKS))))
    assert mapped() == RANKS
    if rank == 1:  # As on another host, where the others' process ids mean something else.
        shared_memory._map = lambda *address, real=shared_memory._map: real(os.getpid(), 0, address[2])
    check_collectives(job.current().channel((2, 1, 0)))
    assert mapped() == RANKS
    if rank == 2:
        shared_memory.COMBINE["sum"] = lambda *_, out: os.kill(os.getpid(), signal.SIGKILL)
    world.all_reduce("the last call", ones := torch.ones(2**23), ones, "sum")


def test_results_a_rank_that_cannot_share_and_one_that_dies_in_the_middle():
    outcomes = run_processes(share_then_lose_a_rank, environments(RANKS), deadline=90)
    for outcome in outcomes[:2]:
        assert "the last call failed" in outcome.error and "rank 2 died" in outcome.error, show(outcomes)
    assert not list(Path("/dev/shm").glob("*ddpx*"))
