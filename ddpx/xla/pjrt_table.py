"""Change an entry in the table of functions through which a PJRT plugin is called."""

import ctypes
from collections.abc import Callable
from typing import Any

# Positions in `PJRT_Api`, in pointers. The table only ever grows at its end.
_PLATFORM_NAME = 17
# Each takes a pointer to its arguments, and returns an error or null.
Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_installed: list[Any] = []


class _PlatformNameArguments(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("extension_start", ctypes.c_void_p),
        ("client", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("name_size", ctypes.c_size_t),
    )


def replace(library: str, position: int, function: Callable[[int], int | None]) -> Any:
    """Put `function` at `position` for the life of the process, and return what was there."""
    get_table = ctypes.CDLL(library).GetPjrtApi
    get_table.restype = ctypes.POINTER(ctypes.c_void_p)
    table = get_table()
    original = Function(table[position])
    _installed.append(Function(function))
    table[position] = ctypes.cast(_installed[-1], ctypes.c_void_p).value
    return original


def rename_platform(library: str, name: str) -> None:
    encoded = name.encode()

    def platform_name(address: int) -> None:
        arguments = _PlatformNameArguments.from_address(address)
        arguments.name, arguments.name_size = encoded, len(encoded)

    replace(library, _PLATFORM_NAME, platform_name)
