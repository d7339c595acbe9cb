"""The monitor in a job of 1,024 ranks."""

import resource

import pytest

from benchmarks import monitor_load
from ddpx import DDPXError
from ddpx.membership import rendezvous
from tests.harness import run_ranks

pytestmark = pytest.mark.eager


def large_job(_):
    load, hard = monitor_load.measure(1024, seconds=3), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, min(hard, 8192)))
    rendezvous._allow_descriptors(1024)
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 4096
    with pytest.raises(DDPXError, match="4096 ranks needs 16384 open files"):
        rendezvous._allow_descriptors(4096)
    return load


def test_rank_zero_hears_no_more_in_a_large_job_and_a_dead_rank_is_named():
    (load,) = run_ranks(large_job, 1, join=False)
    assert 0 < load.reports_a_second < 500
    assert load.message == "all_reduce failed on rank 1023: rank 512 died (it was killed, or it crashed)"
