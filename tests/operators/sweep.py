"""Judge many cases in forked workers, and replace each one that a case aborts, hangs or may spoil."""

import multiprocessing
import os
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from tests.devices import fakes
from tests.operators import cases
from tests.operators.compare import Outcome, judge

_SECONDS_A_CASE = 60
# Compiled graphs are never freed.
_PAIRS_A_WORKER = 150


def _work(link, folder, device, most, seed):
    os.chdir(folder)
    with open("errors", "w") as errors:
        os.dup2(errors.fileno(), 2)
    fakes.start_for_comparing(device)
    while True:
        operator, dtype, after = link.recv()
        for number, sample in cases.samples(operator, dtype, most, seed):
            if number > after:
                link.send(case := cases.Case(operator, dtype, number))
                link.send(judge(case, sample))
        link.send(None)


@dataclass
class _Worker:
    settings: tuple
    case: cases.Case | None = None
    pairs: int = 0
    heard_at: float = field(default_factory=time.monotonic)

    def __post_init__(self):
        context = multiprocessing.get_context("fork")
        self.link, theirs = context.Pipe()
        self.folder = tempfile.TemporaryDirectory()
        self.process = context.Process(target=_work, args=(theirs, self.folder.name, *self.settings))
        self.process.start()
        theirs.close()

    def end(self):
        """Return its last words."""
        self.process.kill()
        self.process.join()
        with self.folder:
            lines = Path(self.folder.name, "errors").read_text(errors="replace").splitlines()
        return next((line for line in lines if " F " in line), " ".join(lines[-3:]))[:400]


def sweep(pairs, device, most, seed, workers=1):
    """Yield each case with its outcome. The calling process must not have started a device."""
    waiting, busy = [(*pair, -1) for pair in reversed(pairs)], {}

    def hand_out(worker=None):
        if worker and (worker.pairs == _PAIRS_A_WORKER or not waiting):
            retire(worker)
            worker = None
        if waiting:
            worker = worker or _Worker((device, most, seed))
            worker.case, worker.pairs, busy[worker.link] = None, worker.pairs + 1, worker
            worker.link.send(waiting.pop())

    def retire(worker):
        del busy[worker.link]
        return worker.end()

    def go_on_without(worker):
        words = retire(worker)
        if worker.case is None:
            raise RuntimeError(f"A worker failed before any case: {words}")
        waiting.append((worker.case.operator, worker.case.dtype, worker.case.number))
        hand_out()
        return words

    try:
        for _ in range(workers):
            hand_out()
        while busy:
            ready = wait(list(busy), timeout=1)
            for link, worker in list(busy.items()):
                if link not in ready:
                    if time.monotonic() - worker.heard_at > _SECONDS_A_CASE:
                        go_on_without(worker)
                        yield worker.case, Outcome("aborted", f"no answer in {_SECONDS_A_CASE} s")
                    continue
                worker.heard_at = time.monotonic()
                try:
                    message = link.recv()
                except (EOFError, ConnectionError):
                    yield worker.case, Outcome("aborted", go_on_without(worker))
                    continue
                if message is None:
                    hand_out(worker)
                elif isinstance(message, cases.Case):
                    worker.case = message
                else:
                    yield worker.case, message
                    if message.detail.startswith("running the graph"):
                        go_on_without(worker)
    finally:
        for worker in busy.values():
            worker.end()
