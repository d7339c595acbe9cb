"""Overwrite a function pointer in a loaded library, which may keep it in read-only memory."""

import ctypes
import mmap
from pathlib import Path
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_FLAGS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}


def _protection(address: int) -> int:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, letters = line.split()[:2]
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            return sum(flag for letter, flag in _FLAGS.items() if letter in letters)
    raise OSError(f"no memory is mapped at {address:#x}")


def protect(address: int, protection: int) -> None:
    """Set the protection of the page in which the address lies."""
    page = address - address % mmap.PAGESIZE
    if _libc.mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), protection):
        raise OSError(ctypes.get_errno(), "this system does not let ddpx write to XLA's table of functions")


def overwrite(address: int, function: Any) -> None:
    """The page gets its protection back. Raises OSError, and changes nothing, if it cannot be written."""
    before = _protection(address)
    protect(address, before | mmap.PROT_WRITE)
    # The library may call it until the process ends, which is after Python has cleared its modules.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
    ctypes.c_void_p.from_address(address).value = ctypes.cast(function, ctypes.c_void_p).value
    protect(address, before)
