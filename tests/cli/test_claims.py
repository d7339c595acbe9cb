"""One live job in a folder, on a disk or at a URL, and no stale claim after a kill."""

# ruff: noqa: F811
import concurrent.futures
import contextlib
import json
import subprocess
import sys
import threading
import time

import pytest

from ddpx import DDPXError, storage
from ddpx.cli.folder import claims
from tests.cli.commands import TRAIN, run, summary
from tests.stores import options  # noqa: F401

pytestmark = pytest.mark.eager
WAITING = """
import pathlib, time
from lightning import Callback

class Wait(Callback):
    def on_train_batch_start(self, trainer, *args):
        pathlib.Path("started").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.05)
"""
HOLDING = """
import sys, time
from pathlib import Path
from ddpx.cli.folder import claims
with claims.held(Path(sys.argv[1])):
    print(flush=True)
    time.sleep(300)
"""


@contextlib.contextmanager
def started(*command, **settings):
    with subprocess.Popen(list(map(str, command)), **settings) as process:
        try:
            yield process
        finally:
            process.kill()


def contents(folder):
    return {
        each: each.read_bytes() for each in folder.rglob("*") if each.is_file() and ".beat" not in each.name
    }


def test_a_second_job_is_refused_and_changes_nothing(tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING)
    job = ["run_dir=run", "strategy.backend=eager", "trainer.devices=1", "trainer.max_steps=1"]
    with started(*TRAIN, *job, "+callbacks.wait._target_=waiting.Wait", cwd=tmp_path) as first:
        while not (tmp_path / "started").exists():
            assert first.poll() is None
            time.sleep(0.05)
        before = contents(tmp_path / "run")
        further_host = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
        seconds = {
            "afresh": ([*job, "seed=1"], {}),
            "resuming": ([*job, "resume=auto"], {}),
            "a further host": (job, further_host),
            "a sweep": (["-m", "seed=1,2", "hydra.sweep.dir=run"], {}),
        }
        for name, (second, variables) in seconds.items():
            printed = run(*TRAIN, *second, cwd=tmp_path, status=1, env=variables)
            assert f"run is in use by another job: process {first.pid} on " in printed, name
            assert contents(tmp_path / "run") == before, name
        (tmp_path / "go").touch()
        assert first.wait(200) == 0
    assert summary(tmp_path / "run")["steps"] == 1 and not list(tmp_path.glob("run/.claim*"))
    assert "- run_dir=run\n" in (tmp_path / "run/.hydra/overrides.yaml").read_text()


def test_a_killed_jobs_claim_goes_at_once_on_its_own_machine(tmp_path):
    variables = {"DDPX_STORAGE_TIMEOUT": "100000"}  # It would not expire.
    with started(sys.executable, "-c", HOLDING, tmp_path, stdout=subprocess.PIPE, env=variables) as holder:
        holder.stdout.readline()
        holder.kill()
        while claims._process(holder.pid):  # It stays a zombie.
            time.sleep(0.01)
        with claims.held(tmp_path):
            assert len(list(tmp_path.glob("*.json"))) == 1


@pytest.fixture(params=["disk", "url"])
def shared(request, options, tmp_path, monkeypatch):
    """A folder whose every user seems to be on another machine."""
    monkeypatch.setattr(claims, "_machine", lambda: None)
    return tmp_path if request.param == "disk" else storage.at(f"s3://bucket/{tmp_path.name}", options)


def test_another_machines_claim_holds_while_it_beats_and_then_expires(shared, monkeypatch):
    monkeypatch.setattr(claims, "_BEATS_A_TIMEOUT", 300)
    with claims.held(shared, "first"):
        claims.join(shared, "first")
        for second in (claims.held(shared, "first").__enter__, lambda: claims.join(shared, "second")):
            with pytest.raises(DDPXError, match="in use by another job"):
                second()
    assert not storage.children(shared)

    stale = {"job": "killed", "is_granted": True, "seconds": 0.2}
    storage.write(shared / f".claim-{'0' * 32}.json", json.dumps(stale).encode())
    claims.join(shared, "next")
    with claims.held(shared, "next"):
        assert not (shared / f".claim-{'0' * 32}.json").exists()


def test_of_jobs_that_start_at_once_exactly_one_goes_on(shared, monkeypatch):
    monkeypatch.setattr(claims, "_BEATS_A_TIMEOUT", 100)
    together, stack = threading.Barrier(4), contextlib.ExitStack()

    def start(_):
        together.wait()
        with contextlib.suppress(DDPXError):
            return stack.enter_context(claims.held(shared))

    with stack, concurrent.futures.ThreadPoolExecutor(4) as jobs:
        assert len(list(filter(None, jobs.map(start, range(4))))) == 1


def test_a_job_whose_claim_was_taken_stops(tmp_path):
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": {"DDPX_STORAGE_TIMEOUT": "1"}}
    with started(sys.executable, "-c", HOLDING, tmp_path, **settings) as holder:
        holder.stdout.readline()
        next(tmp_path.glob("*.json")).unlink()
        assert holder.wait(100) == 1 and b"so as to overwrite nothing" in holder.stderr.read()
