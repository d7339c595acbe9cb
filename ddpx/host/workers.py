"""Keep a loader's workers alive through a signal that is sent to the whole job.

torchrun, SLURM and systemd signal every process, and a rank needs a batch or two more before it can save.
"""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection
from multiprocessing.process import BaseProcess
from typing import Any

from ddpx.patches import Changes, Span, patch


def _obey_parent_alone(signals: Collection[int]) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    while signal.sigwaitinfo(signals).si_pid != parent.pid and parent.is_alive():
        pass
    os._exit(0)  # As torch's own handler does, so that the parent takes it for no failure.


def _run(signals: Collection[int], target: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # A fork server may have started without that.
    threading.Thread(target=_obey_parent_alone, args=(signals,), name="ddpx-signals", daemon=True).start()
    target(*args, **kwargs)


@patch(
    "Signals to new daemon processes",
    Span.RUN,
    "A loader's workers must outlive a SIGTERM to the whole job, or it could not save",
)
def sheltered(changes: Changes, signals: Collection[int]) -> None:
    """They take `signals` from their parent only, as in `terminate()`.

    The signals are blocked, since torch would replace any handler, and a handler is not told the sender.
    """
    stock = BaseProcess.start

    def start(process: Any) -> None:
        if not process.daemon or process._target is None:
            return stock(process)
        process._target = functools.partial(_run, signals, process._target)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # The child inherits it from its birth.
        try:
            return stock(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    if hasattr(signal, "sigwaitinfo"):  # macOS lacks it.
        changes.set(BaseProcess, "start", start)
