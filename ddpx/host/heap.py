"""Make glibc keep the memory that XLA frees after each step, and no more than that."""

import ctypes
import os

from ddpx.patches import Changes

# glibc's numbers for M_MMAP_MAX, M_TRIM_THRESHOLD and M_ARENA_MAX, each with our value and its default.
# Only the main arena can hold a block of over 64 MB.
_OPTIONS = {-4: (0, 65536), -1: (-1, 2**17), -8: (1, 8 * (os.cpu_count() or 1))}
_LEAST_GROWTH = 2**24
# The heap's furthest end so far. It is absent while the allocator is not ours to tune.
_furthest: dict[str, int] = {}
_libc = ctypes.PyDLL(None)


def keep_freed_memory(changes: Changes) -> None:
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if is_tuned or any(name.startswith("MALLOC_") for name in os.environ):
        return
    for option, (ours, default) in _OPTIONS.items():
        _libc.mallopt(option, ours)
        changes.callback(_libc.mallopt, option, default)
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
