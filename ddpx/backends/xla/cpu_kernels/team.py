"""Keep the kernels on one team of OpenMP threads.

OpenMP gives a team to each thread that calls ATen, and XLA runs a graph's nodes on many threads. Once the
teams outnumber the cores, their members stop spinning, and every parallel loop has to wake them first.
"""

import ctypes
import functools
import queue
import threading
from collections.abc import Callable

import torch

_Work = Callable[[], object]
_OMP_PAUSE_SOFT = 1
_requests: queue.SimpleQueue[tuple[_Work, queue.SimpleQueue[BaseException | None]]] = queue.SimpleQueue()
# Not an executor's thread, which would be gone before the last graph ends at exit.
_leader: threading.Thread | None = None


def start() -> None:
    """Call this before a kernel runs. A replica with one core has no team, and is spared the hand-over."""
    global _leader
    if _leader is None and torch.get_num_threads() > 1:
        # Made only now: from Python 3.13 on, a thread that was made before a fork cannot start after it.
        _leader = threading.Thread(target=_serve, name="ddpx-kernels", daemon=True)
        _leader.start()


def run(work: _Work) -> None:
    """Do `work` on the team, and wait for it."""
    if _leader is None:
        work()
        return
    reply: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    _requests.put((work, reply))
    if (error := reply.get()) is not None:
        raise error


def drain() -> None:
    """End the calling thread's own team, if it has one. OpenMP starts another when it is needed."""
    if _leader is not None and (pause := _pause_function()) is not None:
        pause(_OMP_PAUSE_SOFT)


@functools.cache
def _pause_function() -> Callable[[int], int] | None:
    # GNU's version ends the caller's team alone. Those of LLVM and Intel would pause the kernels' team too.
    loaded = ctypes.CDLL(None)
    return None if hasattr(loaded, "kmp_set_blocktime") else getattr(loaded, "omp_pause_resource_all", None)


def _serve() -> None:
    torch.get_num_threads()  # Applies the replica's limit to this thread.
    while True:
        work, reply = _requests.get()
        try:
            work()
        except BaseException as error:
            reply.put(error)
        else:
            reply.put(None)
