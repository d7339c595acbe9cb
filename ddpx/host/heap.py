"""Make glibc keep the memory that a step on the CPU frees, and no more than that."""

import ctypes
import os

from ddpx.patches import Changes, Span, patch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
# The size from which glibc maps a block by itself. It starts at the first, and large tensors raise it.
_FIRST_MAPPED, _LAST_MAPPED = 2**17, 2**25
_LEAST_GROWTH = 2**24
# The heap's furthest end so far. It is absent while the allocator is not ours to tune.
_furthest: dict[str, int] = {}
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
    if _is_left_to_us() and not _furthest:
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


def keep_freed_memory(changes: Changes) -> None:
    if not _is_left_to_us():
        return
    changes.enter_context(one_arena.applied())
    _set(changes, _M_MMAP_MAX, 0, 65536)
    _set(changes, _M_TRIM_THRESHOLD, -1, 2**17)
    _libc.sbrk.restype, _libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    _furthest["end"] = _libc.sbrk(0)
    changes.callback(_furthest.clear)


def release_outgrown() -> None:
    """Call as a graph starts to run. A heap that had to grow has holes that are of no use to it.

    One small block in last step's scratch space is enough, and the space would then be resident twice.
    """
    if _furthest and (end := _libc.sbrk(0)) > _furthest["end"] + _LEAST_GROWTH:
        _furthest["end"] = end
        _libc.malloc_trim(ctypes.c_size_t(2**60))  # So large a margin leaves the heap's end where it is.
