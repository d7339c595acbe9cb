"""Run a call that may never return, such as one to a silent peer or store."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(action: Callable[[], T]) -> Future[T]:
    """Call it on a daemon thread. An executor's threads would keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(action())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="ddpx-background", daemon=True).start()
    return future
