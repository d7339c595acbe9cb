"""Judge each model in a forked process of its own, so that an abort or a hang costs only that model."""

import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tests import harness
from tests.native import cuda_stand_in
from tests.zoo.compare import Outcome, judge
from tests.zoo.models import MODELS

_SECONDS_A_MODEL = 400


def _work(link, folder, name, seed, options):
    os.chdir(folder)
    with open("output", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    try:
        if harness.BACKEND == "graphs":
            cuda_stand_in.install()
        link.send(judge(MODELS[name], seed, **options))
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/torch/" not in frame[0]]
        places = [f"at {frame.filename}:{frame.lineno}" for frame in frames[-3:]]
        link.send(Outcome("raised", notes=[f"{type(error).__name__}: {error}"[:400], *places]))


class _Worker:
    def __init__(self, name, *settings):
        context = multiprocessing.get_context("fork")
        self.name, self.deadline = name, time.monotonic() + _SECONDS_A_MODEL
        self.link, theirs = context.Pipe()
        self.folder = tempfile.TemporaryDirectory()
        self.process = context.Process(target=_work, args=(theirs, self.folder.name, name, *settings))
        self.process.start()
        theirs.close()

    def outcome(self):
        if not self.link.poll():
            return Outcome("aborted", notes=[f"no answer in {_SECONDS_A_MODEL} s"])
        try:
            return self.link.recv()
        except (EOFError, ConnectionError):
            lines = Path(self.folder.name, "output").read_text(errors="replace").splitlines()
            words = next((line for line in lines if line.startswith("F0")), " ".join(lines[-3:]))
            return Outcome("aborted", notes=[words[:400]])

    def end(self):
        self.process.kill()
        self.process.join()
        self.folder.cleanup()


def sweep(names, seed=0, workers=1, **options):
    """Yield each name with its outcome. The calling process must not have started a device."""
    waiting, busy = list(reversed(names)), []
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                busy.append(_Worker(waiting.pop(), seed, options))
            ready = wait([worker.link for worker in busy], timeout=1)
            for worker in [each for each in busy if each.link in ready or time.monotonic() > each.deadline]:
                outcome = worker.outcome()
                busy.remove(worker)
                worker.end()
                yield worker.name, outcome
    finally:
        for worker in busy:
            worker.end()
