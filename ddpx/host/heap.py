"""Make glibc keep the memory that a step on the CPU frees, and no more than that."""

import ctypes
import os
import time

from ddpx.host.hardware import process_memory
from ddpx.patches import Changes, Span, patch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
# The size from which glibc maps a block by itself. It starts at the first, and large tensors raise it.
_FIRST_MAPPED, _LAST_MAPPED = 2**17, 2**25
_SECONDS_BETWEEN_LOOKS = 0.02
# Pages that come back faster are ones that the step needs, and faulting them in would slow it.
_MOST_RELEASED_A_SECOND = 2**27
_ROOM, _RAISE = 1.04, 1.02
# It is empty while the allocator is not ours to tune.
_kept: list["_Ceiling"] = []
_libc = ctypes.PyDLL(None)


def _is_left_to_us() -> bool:
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    is_tuned |= any(name.startswith("MALLOC_") for name in os.environ)
    return hasattr(_libc, "gnu_get_libc_version") and not is_tuned


def _set(changes: Changes, option: int, ours: int, default: int) -> None:
    _libc.mallopt(option, ours)
    changes.callback(_libc.mallopt, option, default)


@patch(
    "One `malloc` arena, on a host with no accelerator",
    Span.PROCESS,
    "Only the first can keep a step's scratch memory, and XLA's threads would inherit any made before them",
)
def one_arena(changes: Changes) -> None:
    if _is_left_to_us():
        _set(changes, _M_ARENA_MAX, 1, 8 * (os.cpu_count() or 1))


@patch(
    "`malloc` keeps its heap, on the native back end on a CPU",
    Span.RUN,
    "Each replay would fault in the pages that the last one gave back",
)
def untrimmed(changes: Changes) -> None:
    if _is_left_to_us() and not _kept:
        _libc.mallopt(_M_MMAP_THRESHOLD, _LAST_MAPPED)  # Any setting stops glibc from raising this one.
        _set(changes, _M_TRIM_THRESHOLD, -1, 2 * _LAST_MAPPED)


@patch(
    "`malloc` maps large blocks, while a step is recorded on a CPU",
    Span.STEP,
    "A recording's small blocks would lie between the tensors' on the heap, and keep the holes from merging",
)
def mapping_large_blocks(changes: Changes) -> None:
    if _is_left_to_us():
        _set(changes, _M_MMAP_THRESHOLD, _FIRST_MAPPED, _LAST_MAPPED)


class _Ceiling:
    """Gives the heap's holes back to the system whenever resident memory is about to set a record.

    One small block in last step's scratch space moves that space, which is then resident twice. Aligned
    blocks also wander through the holes, and bring their pages back.
    """

    def __init__(self) -> None:
        self._bytes, self._looked, self._released = 0.0, 0.0, 0.0

    def enforce(self) -> None:
        if (now := time.monotonic()) < self._looked + _SECONDS_BETWEEN_LOOKS:
            return
        self._looked = now
        if (before := process_memory()["bytes_used"]) > self._bytes:
            _libc.malloc_trim(ctypes.c_size_t(0))
            after = process_memory()["bytes_used"]
            if before - after > (now - self._released) * _MOST_RELEASED_A_SECOND:
                self._bytes *= _RAISE
            self._bytes, self._released = max(self._bytes, after * _ROOM), now


def keep_freed_memory(changes: Changes) -> None:
    if not _is_left_to_us():
        return
    changes.enter_context(one_arena.applied())
    _set(changes, _M_MMAP_MAX, 0, 65536)
    _set(changes, _M_TRIM_THRESHOLD, -1, 2**17)
    _kept.append(_Ceiling())
    changes.callback(_kept.clear)


def release_holes() -> None:
    """Call while a graph runs, so that its scratch space is no hole."""
    if _kept:
        _kept[0].enforce()
