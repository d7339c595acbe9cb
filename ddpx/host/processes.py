"""Start the processes of a job on this host, and see that none outlives a failure."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

_PARENT = "DDPX_PARENT_PID"
# Time for the other ranks to report a failure and leave by themselves.
GRACE_SECONDS = 3.0
# The id of the process of ddpx's that started this one, or 0.
launcher = 0


class Children:
    """Child processes by rank."""

    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(
        self, rank: int, command: Sequence[str], environment: Mapping[str, str], cwd: str | None = None
    ) -> None:
        environment = {**os.environ, **environment, _PARENT: str(os.getpid())}
        self._processes[rank] = subprocess.Popen(command, env=environment, cwd=cwd)

    def wait(self, is_expected: Callable[[int], bool] = lambda code: False) -> dict[int, int]:
        """Wait until all have succeeded or some have failed, and return the latter's exit codes."""
        while True:
            codes = {rank: process.poll() for rank, process in self._processes.items()}
            failed = {rank: code for rank, code in codes.items() if code and not is_expected(code)}
            if failed or None not in codes.values():
                return failed
            time.sleep(0.05)

    def send(self, signal_number: int) -> None:
        for process in self._processes.values():
            process.send_signal(signal_number)

    def stop(self, grace: float = GRACE_SECONDS) -> None:
        deadline = time.monotonic() + grace
        try:
            while time.monotonic() < deadline and any(p.poll() is None for p in self._processes.values()):
                time.sleep(0.05)
        finally:
            self.send(signal.SIGKILL)
            for process in self._processes.values():
                process.wait()


def describe_exit(rank: int, code: int) -> str:
    if code < 0:
        return f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"rank {rank} exited with code {code}"


def exit_now(message: str, code: int = 1) -> None:
    """End this process from any thread, whatever its main thread is stuck in."""
    print(f"ddpx.DDPXError: {message}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(code)


@contextlib.contextmanager
def without_stdout() -> Iterator[None]:
    """Drop what C++ code prints. gloo greets from each rank that connects, and has no switch for it."""
    sys.stdout.flush()
    with open(os.devnull, "w") as nothing, open(os.dup(1), "w") as stdout:
        os.dup2(nothing.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)


@contextlib.contextmanager
def interrupts_deferred(numbers: Iterable[int] = (signal.SIGINT,)) -> Iterator[None]:
    """Put these signals off until the block ends. Between a launch and its write-back, weights are gone."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {each: signal.getsignal(each) for each in numbers if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    received: dict[int, Any] = {}
    for number in handlers:
        signal.signal(number, received.__setitem__)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in received.items():
            handlers[number](number, frame)


def follow_parent(rank: int) -> None:
    """If ddpx started this process, end it soon after its parent is gone."""
    global launcher
    parent = os.environ.pop(_PARENT, None)

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(0.25)
        time.sleep(GRACE_SECONDS)
        exit_now(f"the process that started rank {rank} is gone.")

    if parent == str(os.getppid()):
        launcher = os.getppid()
        threading.Thread(target=watch, name="ddpx-follow-parent", daemon=True).start()
