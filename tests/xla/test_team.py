"""With several cores to a replica, every CPU kernel runs on the same OpenMP team."""

import os
import threading
import time

import pytest
import torch

import ddpx
from ddpx.backends.xla.cpu_kernels.call import call, like
from ddpx.backends.xla.runtime import lazy
from tests.harness import run_processes, show

seen, has_launched = set(), threading.Event()


def double(x, out):
    seen.add((threading.current_thread().name, torch.get_num_threads()))
    torch.mul(x, 2, out=out)


def fail(x, out):
    has_launched.wait(30)
    raise ValueError("no such luck")


def threads():
    return set(os.listdir("/proc/self/task"))


def on_two_cores(_):
    torch.set_num_threads(2)
    x = torch.ones(100_000).to(ddpx.init("cpu"))
    step = ddpx.compile(lambda x: sum(call(double, [x + i], [like(x)])[0] for i in range(16)), replay=True)
    for _ in range(6):
        assert step(x)[0].item() == 16 * 17
    assert seen == {("ddpx-kernels", 2)}

    before = threads()
    torch.ones(1_000_000).sum()
    own_team = threads() - before
    assert own_team
    step(x)
    while own_team & threads():  # The harness has a deadline.
        time.sleep(0.01)

    (lost,) = call(fail, [x], [like(x)])
    lazy.launch_pending()
    has_launched.set()
    for _ in range(2):
        with pytest.raises(ddpx.DDPXError, match="ValueError: no such luck"):
            lost.cpu()
    return "finished"


def test_kernels_share_one_team_and_the_main_threads_own_makes_way():
    (outcome,) = run_processes(on_two_cores, [{"OMP_NUM_THREADS": "2"}], deadline=60)
    # Not the exit code: if the failed graph ran on the launching thread, torch_xla reports it again at exit.
    assert outcome.result == "finished", show([outcome])
