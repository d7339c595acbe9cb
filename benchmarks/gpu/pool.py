"""Run many tasks on one card, each in processes of its own, and stop at a deadline.

Tasks start in order, as cores and the card's memory allow. A timed task prepares beside the others and then
calls `worker.wait_for_card()`. It goes on when the untimed tasks have ended, and while the other timed ones
are paused with SIGSTOP, so nothing else uses the card or the cores while it measures.
"""

import contextlib
import math
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu import worker

_POLL_SECONDS = 0.02
# For the kernels that paused processes have queued.
_DRAIN_SECONDS = 0.3
_SECONDS_TO_DIE = 5


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    function: Callable[[], Any]
    # One process starts in each. All work in one new folder.
    environments: Sequence[Mapping[str, str]] = ({},)
    gigabytes: float = 0
    # After this long it counts as hung. Of a timed task, only its turn on the card counts.
    seconds: float = math.inf
    is_timed: bool = False
    # The same for a timed task's preparation, less the pauses.
    seconds_to_prepare: float = math.inf


@dataclass
class Exit:
    """How one process ended."""

    code: int | None = None
    result: Any = None
    error: str | None = None
    log: str = ""

    def fault(self) -> str | None:
        if self.error or self.code == 0:
            return self.error
        if self.code is not None and self.code < 0:
            return f"killed by {signal.Signals(-self.code).name}"
        last_lines = self.log.strip().splitlines()[-1:]
        return ": ".join([f"exited with code {self.code}", *last_lines])


@dataclass(frozen=True)
class Outcome:
    task: Task
    exits: Sequence[Exit] = ()
    seconds: float = 0
    hung_after: float | None = None  # The limit that it reached.
    not_run: str | None = None  # Why it has no result, through no fault of its own.

    @property
    def has_hung(self) -> bool:
        return self.hung_after is not None

    def fault(self) -> str | None:
        if self.has_hung:
            return f"hung, and was killed after {self.hung_after:g} s"
        faults = [(rank, fault) for rank, each in enumerate(self.exits) if (fault := each.fault())]
        if len(self.exits) > 1:
            return "; ".join(f"rank {rank}: {fault}" for rank, fault in faults) or None
        return faults[0][1] if faults else None


@dataclass
class _Process:
    handle: Any
    pipe: Any
    log: Path
    exit: Exit = field(default_factory=Exit)
    is_ready: bool = False

    def listen(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while self.pipe.poll():
                kind, value = self.pipe.recv()
                if kind == "ready":
                    self.is_ready = True
                else:
                    setattr(self.exit, kind, value)

    def signal_group(self, number: int) -> None:
        try:
            os.killpg(self.handle.pid, number)
        except ProcessLookupError:  # It has ended, or has not made its group yet.
            self.signal(number)

    def signal(self, number: int) -> None:
        if self.handle.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.handle.pid, number)


class _Running:
    def __init__(self, task: Task, context: Any, scratch: Path) -> None:
        self.task, self.processes = task, []
        folder = Path(tempfile.mkdtemp(dir=scratch))
        for index, environment in enumerate(task.environments):
            (log := folder / f"{index}.log").touch()
            ours, theirs = context.Pipe()
            arguments = pickle.dumps(task.function), dict(environment), folder, log, theirs
            (handle := context.Process(target=worker.main, args=arguments)).start()
            theirs.close()
            self.processes.append(_Process(handle, ours, log))
        self.started = time.monotonic()
        self.allow(task.seconds_to_prepare if task.is_timed else task.seconds)

    def allow(self, seconds: float) -> None:
        self.allowed, self.limit = seconds, time.monotonic() + seconds

    @property
    def is_ready(self) -> bool:
        return all(process.is_ready for process in self.processes)

    def has_ended(self) -> bool:
        has_ended = not any(process.handle.is_alive() for process in self.processes)
        was_ready = self.is_ready
        for process in self.processes:
            process.listen()
        if self.is_ready and not was_ready:
            self.allow(math.inf)  # Until its turn.
        return has_ended

    def signal_groups(self, number: int) -> None:
        for process in self.processes:
            process.signal_group(number)

    def show_stacks(self) -> None:
        for process in self.processes:
            process.signal(worker.SHOW_STACKS)

    def close(self, wait_until: float, **state: Any) -> Outcome:
        self.signal_groups(signal.SIGKILL)
        for process in self.processes:
            process.handle.join(max(wait_until - time.monotonic(), 0))
            process.exit.code = process.handle.exitcode
            process.exit.log = process.log.read_text(errors="replace")
            process.pipe.close()
        exits = [process.exit for process in self.processes]
        return Outcome(self.task, exits, time.monotonic() - self.started, **state)


class Pool:
    """`context` is one of multiprocessing's, and `deadline` a time of `time.monotonic()`."""

    def __init__(self, context: Any, scratch: Path, cores: int, gigabytes: float, deadline: float) -> None:
        self._context, self._scratch, self._deadline = context, scratch, deadline
        self._cores, self._gigabytes = cores, gigabytes
        self._waiting: list[Task] = []
        self._running: list[_Running] = []
        self._pauses: list[tuple[float, float]] = []
        self._reason_to_stop = "the time ran out"

    def stop(self, reason: str) -> None:
        """Bring the deadline forward to now. A signal handler may call this."""
        self._deadline, self._reason_to_stop = 0, reason

    def run(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """Yield one outcome for each task, as soon as it is known."""
        self._waiting = list(tasks)
        try:
            while (self._waiting or self._running) and time.monotonic() < self._deadline:
                self._start_what_fits()
                time.sleep(_POLL_SECONDS)
                for each in list(self._running):
                    yield from self._collect(each)
                if all(each.task.is_timed for each in self._running):
                    yield from self._give_turns()
            yield from self._give_up()
        finally:
            for each in self._running:
                each.signal_groups(signal.SIGKILL)

    def _start_what_fits(self) -> None:
        for task in list(self._waiting):
            busy = sum(len(each.processes) for each in self._running if not each.is_ready)
            if self._running and busy + len(task.environments) > self._cores:
                return  # A smaller task must not keep a larger one from the cores for ever.
            taken = sum(each.task.gigabytes for each in self._running)
            if not self._running or taken + task.gigabytes <= self._gigabytes:
                self._waiting.remove(task)
                self._running.append(_Running(task, self._context, self._scratch))

    def _collect(self, running: _Running) -> Iterator[Outcome]:
        has_ended = running.has_ended()
        if not has_ended and time.monotonic() < running.limit:
            return
        if not has_ended:
            running.show_stacks()
            time.sleep(_DRAIN_SECONDS)
        self._running.remove(running)
        yield running.close(
            time.monotonic() + _SECONDS_TO_DIE, hung_after=None if has_ended else running.allowed
        )

    def _give_turns(self) -> Iterator[Outcome]:
        if not (ready := [each for each in self._running if each.is_ready]):
            return
        paused, paused_at = [each for each in self._running if each not in ready], time.monotonic()
        for each in paused:
            each.signal_groups(signal.SIGSTOP)
        time.sleep(_DRAIN_SECONDS if paused else 0)
        for each in ready:
            if time.monotonic() >= self._deadline:
                break
            each.allow(each.task.seconds)
            for process in each.processes:
                with contextlib.suppress(ConnectionError):  # It has died, which its exit code will show.
                    process.pipe.send(self._pauses)
            while each in self._running and time.monotonic() < self._deadline:
                time.sleep(_POLL_SECONDS)
                yield from self._collect(each)
        self._pauses.append((paused_at, time.monotonic()))
        for each in paused:
            each.signal_groups(signal.SIGCONT)
            each.limit += time.monotonic() - paused_at

    def _give_up(self) -> Iterator[Outcome]:
        for each in self._running:
            each.show_stacks()
        time.sleep(_DRAIN_SECONDS if self._running else 0)
        for each in self._running:
            each.signal_groups(signal.SIGKILL)
        wait_until = time.monotonic() + _SECONDS_TO_DIE
        while self._running:
            each = self._running.pop(0)
            reason = f"{self._reason_to_stop} {time.monotonic() - each.started:.0f} s after its start"
            yield each.close(wait_until, not_run=reason)
        for task in self._waiting:
            yield Outcome(task, not_run=f"{self._reason_to_stop} before its start")
