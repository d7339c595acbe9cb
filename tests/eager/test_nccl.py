"""The CUDA transport, with torch's gloo in the place of its NCCL: the two have one interface."""

import re
import time

import pytest
import torch
import torch.distributed as dist

from ddpx.collectives import job
from ddpx.eager.nccl import NcclTransport
from tests.collectives import contract
from tests.collectives.test_faults import assert_errors
from tests.harness import assert_close, environments, run_processes, run_ranks, show

pytestmark = pytest.mark.eager


class StandIn:
    calls = 0

    def __init__(self, store, index, size):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self.gloo = dist.ProcessGroupGloo(store, index, size, options)

    def __getattr__(self, name):
        StandIn.calls += 1
        return getattr(self.gloo, name)


def over(connect):
    current = job.current()
    current.transports[current.backend] = NcclTransport(current, torch.device("cpu"), connect)
    return current.world


def every_call(rank):
    world = over(StandIn)
    for case in contract.CASES:
        result = contract.call(case, world, contract.values(case, rank, 2))
        assert_close(result, contract.expected(case, rank, 2), 0)
    assert StandIn.calls == 42  # The other 10 are reductions that NCCL lacks, and go through the host.
    assert world.exchange(torch.ones(2 * rank), [rank] * 2, [0, 1]).tolist() == [1]


def test_every_collective_gives_the_exact_values():
    run_ranks(every_call, 2)


def mismatched(rank):
    over(StandIn).all_reduce(torch.ones(2, 3).T if rank else torch.ones(2, 3))


def test_calls_that_differ_are_named_before_any_data_moves():
    outcomes = run_processes(mismatched, environments(2), join=True)
    assert_errors(outcomes, [0, 1], r"rank 0: .*\(2, 3\) on the GPU.*rank 1: .*\(3, 2\) on the GPU")


class NeverDone:
    def __init__(self, *_):
        pass

    def allreduce(self, *_):
        return self

    def wait(self):
        pass

    abort = wait

    def is_completed(self):
        return False


def dies_in_the_collective(rank):
    job._STUCK_SECONDS = 1
    over(NeverDone).all_reduce(torch.ones(2))
    if rank == 1:
        raise ValueError("a bad sample")
    time.sleep(600)  # As in a read, which waits for the GPU.


def test_a_rank_whose_gpu_waits_for_a_failed_rank_ends():
    outcomes = run_processes(dies_in_the_collective, environments(2), join=True, deadline=60)
    assert re.search("(?s)Rank 0 gave up waiting for its device.*a bad sample", outcomes[0].output), show(
        outcomes
    )
