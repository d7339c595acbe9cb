"""The pool that shares one card among tasks, with real processes that import no torch."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu import worker
from benchmarks.gpu.pool import Pool, Task

pytestmark = pytest.mark.eager
PATIENCE = 120


def pool_in(folder, cores=4, gigabytes=10):
    return Pool(multiprocessing.get_context("spawn"), folder, cores, gigabytes, time.monotonic() + PATIENCE)


def run(pool, *tasks):
    return {outcome.task.name: outcome for outcome in pool.run(tasks)}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def crash():
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hang_with_a_child(note):
    note.with_suffix(".partial").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    note.with_suffix(".partial").rename(note)
    time.sleep(600)


def hang_in_its_turn(note):
    worker.wait_for_card()
    hang_with_a_child(note)


def test_a_task_that_raises_crashes_or_hangs_costs_only_its_own_outcome(tmp_path):
    outcomes = run(
        pool_in(tmp_path),
        Task(name="raises", function=partial(int, "x")),
        Task(name="crashes", function=crash),
        Task(name="hangs", function=partial(time.sleep, 600), seconds=0.5),
        Task(
            name="hangs late", function=partial(hang_in_its_turn, tmp_path / "pid"), seconds=2, is_timed=True
        ),
        Task(name="hangs early", function=partial(time.sleep, 600), seconds_to_prepare=0.7, is_timed=True),
        Task(name="ranks", function=partial(os.getenv, "RANK"), environments=[{"RANK": "0"}, {"RANK": "1"}]),
    )
    assert outcomes["raises"].fault().startswith("ValueError: invalid literal")
    assert outcomes["crashes"].fault() == "killed by SIGKILL"
    assert outcomes["crashes"].exits[0].log == "last words\n"
    assert outcomes["hangs"].fault() == "hung, and was killed after 0.5 s"
    assert outcomes["hangs early"].fault() == "hung, and was killed after 0.7 s"
    assert outcomes["hangs late"].has_hung and "in hang_in_its_turn" in outcomes["hangs late"].exits[0].log
    assert [each.result for each in outcomes["ranks"].exits] == ["0", "1"] and not outcomes["ranks"].fault()


def test_at_the_deadline_all_processes_end_and_no_task_is_lost(tmp_path):
    pool, note = pool_in(tmp_path, cores=2), tmp_path / "pid"
    tasks = [
        Task(name="started", function=partial(hang_with_a_child, note), gigabytes=6),
        Task(name="too large", function=int, gigabytes=6),
        Task(name="small", function=partial(wait_until, note.exists), gigabytes=4),
    ]
    outcomes = pool.run(tasks)
    assert next(outcomes).task.name == "small"
    pool.stop("it was late")
    started, too_large = outcomes
    assert (
        started.not_run.endswith("s after its start") and too_large.not_run == "it was late before its start"
    )
    wait_until(partial(is_gone, int(note.read_text())))


def prepare_until(note, go):
    child = subprocess.Popen(["sleep", "600"])
    note.with_suffix(".partial").write_text(f"{os.getpid()} {child.pid}")
    note.with_suffix(".partial").rename(note)
    wait_until(go.exists)
    worker.finish_turn(worker.wait_for_card())


def work_after(ready, done):
    wait_until(ready.exists)
    time.sleep(0.5)
    done.touch()


def look_around(note, ready, done, go):
    wait_until(note.exists)
    ready.touch()
    worker.wait_for_card()
    has_waited, now = done.exists(), time.monotonic()
    for pid in note.read_text().split():
        wait_until(lambda pid=pid: psutil.Process(int(pid)).status() == psutil.STATUS_STOPPED)
    go.touch()
    worker.finish_turn((has_waited, now))


def test_a_timed_task_has_the_machine_to_itself(tmp_path):
    note, ready, done, go = (tmp_path / name for name in ("note", "ready", "done", "go"))
    outcomes = run(
        pool_in(tmp_path),
        Task(name="untimed", function=partial(work_after, ready, done)),
        Task(name="slow", function=partial(prepare_until, note, go), is_timed=True),
        Task(name="quick", function=partial(look_around, note, ready, done, go), is_timed=True),
    )
    assert [outcome.fault() for outcome in outcomes.values()] == [None] * 3
    has_waited, turn = outcomes["quick"].exits[0].result
    ((paused, resumed),) = outcomes["slow"].exits[0].result
    assert has_waited and paused < turn < resumed


def test_workers_end_when_the_pool_is_killed(tmp_path):
    code = "import sys; from tests.gpu.test_pool import *; folder = Path(sys.argv[1]); "
    code += "run(pool_in(folder), Task(name='a', function=partial(hang_with_a_child, folder / 'pid')))"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2]) as process:
        try:
            wait_until((tmp_path / "pid").exists)
        finally:
            process.kill()
    wait_until(partial(is_gone, int((tmp_path / "pid").read_text())))
