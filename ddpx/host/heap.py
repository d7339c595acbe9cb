"""Make glibc keep the memory that XLA frees after each step, and no more than that."""

import ctypes
import os

from ddpx.patches import Changes, Span, patch

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_LEAST_GROWTH = 2**24
# The heap's furthest end so far. It is absent while the allocator is not ours to tune.
_furthest: dict[str, int] = {}
_libc = ctypes.PyDLL(None)


def _is_left_to_us() -> bool:
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return not is_tuned and not any(name.startswith("MALLOC_") for name in os.environ)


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
