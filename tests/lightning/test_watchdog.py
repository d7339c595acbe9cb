"""A rank that makes no progress says where it is, and SIGTERM ends it."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

import ddpx
from ddpx.host import watchdog
from tests.harness import environments, init, run_processes, run_ranks, show
from tests.lightning.modules import Classifier, loader, trainer
from tests.lightning.test_launching import started

pytestmark = pytest.mark.eager


def stuck_in_python():
    time.sleep(600)


def stuck_with_the_gil():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)


STUCK = [stuck_in_python, stuck_with_the_gil]


def terminate_soon():
    """From outside, since this process may be unable to run any Python by then."""
    subprocess.Popen(["sh", "-c", f"sleep 1; kill -TERM {os.getpid()}"])


def terminated_while(_, stuck, stage):
    class Stuck(Classifier):
        def training_step(self, batch, batch_idx):
            terminate_soon(), stuck()

        test_step = training_step

    watchdog.SIGTERM_SECONDS = 1
    getattr(trainer({}, 1), stage)(Stuck(), loader(8))


@pytest.mark.parametrize(("stuck", "stage"), [(STUCK[0], "fit"), (STUCK[1], "fit"), (STUCK[0], "test")])
def test_sigterm_ends_a_stuck_rank_with_its_stack(stuck, stage):
    (outcome,) = run_processes(terminated_while, [{}], stuck, stage, deadline=90)
    assert outcome.exit_code == (143 if stuck is stuck_in_python else -signal.SIGKILL), show([outcome])
    assert re.search(rf"(?s)rank 0 has .*SIGTERM.* in {stuck.__name__}", outcome.output), outcome.output


def waits_for_the_report(rank, stuck):
    init(3)
    try:
        stuck() if rank else dist.barrier()
    except ddpx.DDPXError:
        while stuck.__name__ not in Path("1.output").read_text():
            time.sleep(0.1)
        raise


@pytest.mark.parametrize("stuck", STUCK)
def test_a_rank_that_keeps_the_others_waiting_says_where_it_is(stuck):
    waiting, stalled = run_processes(
        waits_for_the_report, environments(2), stuck, join=True, wait_for=[0], deadline=60
    )
    assert re.search(rf"(?s)ddpx: rank 1 has .* in {stuck.__name__}", stalled.output)
    assert "rank 1" in waiting.error


def slow_but_sound(_, slow):
    class Slow(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

        def on_train_batch_end(self, *_):
            time.sleep(3 * (slow == "steps"))

        def on_save_checkpoint(self, *_):
            time.sleep(4 * (slow == "saves"))

    watchdog.SIGTERM_SECONDS = 2
    fitter = trainer({}, 1, callbacks=[Slow(), ModelCheckpoint(".")], enable_checkpointing=True)
    with pytest.raises(SIGTERMException):
        fitter.fit(Classifier(), loader(64))
    return torch.load("last.ckpt", weights_only=True)["global_step"]


@pytest.mark.parametrize("slow", ["steps", "saves"])
def test_a_job_that_is_only_slow_has_time_to_save(slow):
    assert run_ranks(slow_but_sound, 1, slow, join=False) == [3]


ORPHANED = """
import ctypes, os, time, ddpx
def work(rank):
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex), libc.kill(os.getppid(), 9), libc.pthread_mutex_lock(mutex)
ddpx.launch(lambda rank: ddpx.compile(work)(rank), devices=1, backend="eager")
"""


def test_a_frozen_rank_ends_when_its_launcher_is_gone(tmp_path):
    (tmp_path / "job.py").write_text(ORPHANED)
    with started(tmp_path, "job.py") as process:
        assert process.wait(200) == -signal.SIGKILL
    assert re.search("(?s)ends with its launcher.* in work", (tmp_path / "output").read_text())


def test_a_process_ends_though_python_stopped_the_watchdog_in_mid_beat():
    code = """
import threading, time
from ddpx.host import watchdog

(block := watchdog.watching()).__enter__()
has_it = threading.Event()
stay = "watchdog._state._beating.acquire(), has_it.set(), time.sleep(600)"
names = dict(watchdog=watchdog, has_it=has_it, time=time)
threading.Thread(target=exec, args=(stay, names), daemon=True).start()
has_it.wait()
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
