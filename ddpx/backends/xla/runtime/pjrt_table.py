"""Call, and replace, entries in the table of functions through which a PJRT plugin is used."""

import ctypes
import enum
import functools
from collections.abc import Callable
from typing import Any

from ddpx.backends.xla.runtime import pointers

# Each takes a pointer to its arguments, and returns an error or null.
Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
# Every entry's arguments start with their own size and a pointer to extensions.
_HEADER_WORDS = 2
_WORD = ctypes.sizeof(ctypes.c_size_t)
# The latest minor version of PJRT whose options for a launch are no longer than torch_xla's.
_VERSION_OF_TORCH_XLA = 75
_VERSION_OFFSET, _PADDED_OPTIONS_BYTES = 36, 512
_padded: set[str] = set()


class Entry(enum.IntEnum):
    """Positions in `PJRT_Api`, in pointers. The table only ever grows at its end."""

    DESTROY_ERROR = 5
    ERROR_MESSAGE = 6
    CREATE_CLIENT = 15
    PLATFORM_NAME = 17
    PLATFORM_VERSION = 19
    DEVICES = 20
    COMPILE = 25
    DEVICE_KIND = 31
    DEVICE_TEXT = 33
    DEVICE_DESCRIPTION = 34
    DESTROY_EXECUTABLE = 45
    SERIALIZE = 54
    GET_EXECUTABLE = 56
    EXECUTE = 60
    DESERIALIZE_AND_LOAD = 61


def _table(library: str) -> Any:
    get_table = ctypes.CDLL(library).GetPjrtApi
    get_table.restype = ctypes.POINTER(ctypes.c_void_p)
    return get_table()


def fields(address: int, count: int) -> Any:
    """The first fields of the arguments at `address`, as words that can be read and written."""
    return (ctypes.c_size_t * count).from_address(address + _HEADER_WORDS * _WORD)


def call(library: str, entry: Entry, *given: int, results: int = 0) -> list[int]:
    """Return the fields that follow those `given`, or raise the plugin's error."""
    count = _HEADER_WORDS + len(given) + results
    words = (ctypes.c_size_t * count)(count * _WORD, 0, *given)
    error = Function(_table(library)[entry])(ctypes.addressof(words))
    if error and entry not in (Entry.ERROR_MESSAGE, Entry.DESTROY_ERROR):  # Those two return nothing.
        message = ctypes.string_at(*call(library, Entry.ERROR_MESSAGE, error, results=2))
        call(library, Entry.DESTROY_ERROR, error)
        raise RuntimeError(message.decode(errors="replace"))
    return words[count - results :]


def replace(library: str, entry: Entry, function: Callable[[int], int | None]) -> Any:
    """Put `function` in the entry's place for the life of the process, and return what was there."""
    table = _table(library)
    original = Function(table[entry])
    pointers.overwrite(ctypes.addressof(table.contents) + entry * _WORD, Function(function))
    return original


@functools.cache
def pad_launch_options(library: str) -> bool:
    """A newer plugin refuses torch_xla's options as too short, so give it zeros for the fields added since.

    Return whether it needs that. Each launch then calls Python.
    """
    version = ctypes.c_int.from_address(ctypes.addressof(_table(library).contents) + _VERSION_OFFSET)
    if version.value <= _VERSION_OF_TORCH_XLA:
        return False

    def execute(address: int) -> int | None:
        arguments, padded = fields(address, 2), ctypes.create_string_buffer(_PADDED_OPTIONS_BYTES)
        short = arguments[1]
        ctypes.memmove(padded, short, ctypes.c_size_t.from_address(short).value)
        ctypes.c_size_t.from_buffer(padded).value = _PADDED_OPTIONS_BYTES
        arguments[1] = ctypes.addressof(padded)
        try:
            return original(address)
        finally:
            arguments[1] = short

    original = replace(library, Entry.EXECUTE, execute)
    _padded.add(library)
    return True


def pads_launches() -> bool:
    return bool(_padded)


def rename_platform(library: str, name: str) -> None:
    text = ctypes.create_string_buffer(name.encode())

    def platform_name(address: int) -> None:
        fields(address, 3)[1:] = ctypes.addressof(text), len(text.value)

    replace(library, Entry.PLATFORM_NAME, platform_name)
