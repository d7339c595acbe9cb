"""Have a rank that makes no progress say where it is, and see that SIGTERM and Ctrl-C end it.

A thread does that. Where a call holds the GIL for good, `sentinel.py` does it from outside.
"""

import contextlib
import faulthandler
import fcntl
import math
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from ddpx.host import processes, sentinel
from ddpx.patches import Changes, Span, patch

REPORT_SECONDS, SIGTERM_SECONDS = 120.0, 30.0
# A job whose steps are slow gets this many times its slowest, so that it can still stop in good order.
_SLOWEST_TIMES = 3


class _Watchdog:
    def __init__(self) -> None:
        self.name, self.timeout = "rank 0", math.inf
        # How many blocks are open in which: progress is due; SIGTERM must end the rank; a save is under way.
        self.depth = {"watching": 0, "ending": 0, "saving": 0}
        self.progress_at = self.waited_at = self.reported_at = self.slowest = 0.0
        self.has_stepped = False
        self.terminated_at: float | None = None
        self.blocked_since: Callable[[], float | None] | None = None
        self.descriptors: list[int] = []
        self._beating, self._told = threading.RLock(), (math.inf, math.inf)

    def start(self) -> int:
        """Return the descriptor to which signals are to be written."""
        if not self.descriptors:
            (beats, self._beats), (signals, wakeup), (self._signals, passed_on) = (_pipe() for _ in range(3))
            given = {beats: sentinel.BEATS, signals: sentinel.SIGNALS, passed_on: sentinel.PASSED_ON}
            arguments = [str(os.getpid()), str(processes.launcher), self.name]
            os.posix_spawn(
                sys.executable,
                [sys.executable, "-IS", sentinel.__file__, *arguments],
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, *pair) for pair in given.items()],
                setsigmask=signal.valid_signals(),  # A scheduler signals every process of the job.
            )
            for descriptor in given:
                os.close(descriptor)
            self.descriptors = [wakeup, self._beats, self._signals]
            for descriptor in self.descriptors:
                os.set_blocking(descriptor, False)
            faulthandler.register(sentinel.PRINT_STACKS, 2)
            threading.Thread(target=self._watch, name="ddpx-watchdog", daemon=True).start()
        return self.descriptors[0]

    def _limits(self) -> tuple[float, float]:
        """The seconds with no progress after which the rank reports, and after which SIGTERM ends it."""
        slow = self.timeout if self.depth["saving"] else min(_SLOWEST_TIMES * self.slowest, self.timeout)
        # Before the other ranks give up on this one, and its launcher kills it.
        report = min(max(REPORT_SECONDS, slow), 0.75 * self.timeout)
        end = max(SIGTERM_SECONDS, slow)
        return report, end if self.depth["ending"] else math.inf

    def beat(self, only_with_news: bool = False) -> None:
        """The sentinel must have the limits before the main thread can freeze."""
        if sys.is_finalizing():  # Python has stopped the watchdog's thread, which may hold the lock.
            return
        with self._beating:
            limits = self._limits()
            if self.descriptors and not (only_with_news and limits == self._told):
                self._told = limits
                with contextlib.suppress(OSError):
                    os.write(self._beats, f"{limits[0]} {limits[1]}\n".encode())

    def _watch(self) -> None:
        while True:
            self.beat()
            if select.select([self._signals], [], [], sentinel.TICK_SECONDS)[0]:
                self._on_signals(os.read(self._signals, 64))
            self._check()

    def _on_signals(self, numbers: bytes) -> None:
        now = time.monotonic()
        if not numbers:  # The sentinel was killed.
            time.sleep(sentinel.TICK_SECONDS)
        if signal.SIGTERM in numbers and self.terminated_at is None:
            self.terminated_at = now
        if signal.SIGINT in numbers and (blocked_since := self.blocked_since) is not None:
            time.sleep(processes.GRACE_SECONDS)
            if (since := blocked_since()) is not None and since < now:
                processes.exit_now("interrupted while compiling or waiting for the device.")

    def _check(self) -> None:
        (report_after, end_after), now = self._limits(), time.monotonic()
        if self.terminated_at is not None and now - max(self.terminated_at, self.progress_at) > end_after:
            processes.exit_now(
                f"{self.name} has made no progress in the {end_after:.0f} s since SIGTERM, and so ends with "
                f"nothing saved. It was here:\n{_main_stack()}",
                128 + signal.SIGTERM,
            )
        since = max(self.progress_at, self.waited_at)
        if self.depth["watching"] and now - since > report_after and self.reported_at < since:
            self.reported_at = now
            print(
                f"ddpx: {self.name} has made no progress for {now - since:.0f} s. It goes on, and is here:\n"
                f"{_main_stack()}",
                file=sys.stderr,
                flush=True,
            )


def _pipe() -> list[int]:
    """A pipe whose descriptors lie above the numbers that the sentinel's get."""
    low = os.pipe()
    high = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, sentinel.PASSED_ON + 1) for each in low]
    for each in low:
        os.close(each)
    return high


def _main_stack() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return "".join(traceback.format_stack(frame)).rstrip()


_state = _Watchdog()


def _start_over() -> None:
    """Reset the watchdog in a forked child, whose signals are not the rank's."""
    global _state
    if _state.descriptors:
        if (taken := signal.set_wakeup_fd(-1)) not in _state.descriptors:
            signal.set_wakeup_fd(taken)
        for descriptor in _state.descriptors:
            os.close(descriptor)
    _state = _Watchdog()


os.register_at_fork(after_in_child=_start_over)


def introduce(rank: int, timeout: float) -> None:
    _state.name, _state.timeout = f"rank {rank}", timeout
    _state.beat(only_with_news=True)


def note_progress() -> None:
    """A step has begun."""
    now = time.monotonic()
    if _state.has_stepped:  # Setting up says nothing of how long a step takes.
        _state.slowest = max(_state.slowest, now - _state.progress_at)
    _state.progress_at, _state.has_stepped = now, True


def note_waiting() -> None:
    """This rank is in a collective, which by itself names the ranks that it waits for."""
    _state.waited_at = time.monotonic()


@contextlib.contextmanager
def _within(kind: str) -> Iterator[None]:
    state = _state
    state.start()
    state.progress_at = time.monotonic()
    state.depth[kind] += 1
    state.beat(only_with_news=True)
    try:
        yield
    finally:
        state.progress_at = time.monotonic()
        state.depth[kind] -= 1
        state.beat(only_with_news=True)


def watching() -> contextlib.AbstractContextManager[None]:
    """Around code that must keep making steps or collectives."""
    return _within("watching")


def saving() -> contextlib.AbstractContextManager[None]:
    """Around a save, which SIGTERM may cut short only after the job's `timeout`."""
    return _within("saving")


@patch("Python's descriptor for signals", Span.RUN, "Python runs no handler while the main thread is in C")
def _hearing_signals(changes: Changes) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    if (taken := signal.set_wakeup_fd(_state.start(), warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(taken)  # An event loop has it.
    else:
        changes.callback(signal.set_wakeup_fd, -1)


@contextlib.contextmanager
def ending_on_sigterm() -> Iterator[None]:
    """Around a run whose handler only takes note of SIGTERM, to act on it after the step."""
    _state.terminated_at, _state.slowest, _state.has_stepped = None, 0.0, False
    with _hearing_signals.applied(), _within("ending"):
        yield


@patch("Ctrl-C during a compile", Span.RUN, "It would go unheard while the main thread waits for the device")
def exit_on_interrupt(changes: Changes, blocked_since: Callable[[], float | None]) -> None:
    if not hasattr(sys, "ps1") and "ipykernel" not in sys.modules:
        changes.enter_context(_hearing_signals.applied())
        changes.set(_state, "blocked_since", blocked_since)
