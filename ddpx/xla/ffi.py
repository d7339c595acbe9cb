"""XLA's foreign function interface, as ctypes structures.

The interface is a versioned C ABI (xla/ffi/api/c_api.h), but torch_xla does not export the function
that returns it. The wheel keeps its symbol table, so the address can be read from the ELF file.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, BinaryIO

import numpy as np
import torch_xla

from ddpx.errors import DDPXError

_HEADER: list[Any] = [("struct_size", c_size_t), ("extension", c_void_p)]
_METADATA_EXTENSION = 1
_INTERNAL_ERROR = 13
_SYMBOL_TABLE = 2
_SYMBOL = np.dtype([("name", "<u4"), ("info", "<u4"), ("value", "<u8"), ("size", "<u8")])
_PIECE = 2**15 * _SYMBOL.itemsize


class _Version(Structure):
    _fields_ = (*_HEADER, ("major", c_int), ("minor", c_int))


class _Api(Structure):
    _fields_ = (
        *_HEADER,
        ("version", _Version),
        ("internal", c_void_p),
        ("create_error", CFUNCTYPE(c_void_p, c_void_p)),
        ("error_message", c_void_p),
        ("destroy_error", c_void_p),
        ("register_handler", CFUNCTYPE(c_void_p, c_void_p)),
    )


class Buffer(Structure):
    _fields_ = (*_HEADER, ("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", POINTER(c_int64)))


class Buffers(Structure):
    _fields_ = (*_HEADER, ("count", c_int64), ("types", c_void_p), ("items", POINTER(POINTER(Buffer))))

    def contents(self) -> list[Buffer]:
        return [item[0] for item in self.items[: self.count]]


class CallFrame(Structure):
    _fields_ = (
        *_HEADER,
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int),
        ("arguments", Buffers),
        ("results", Buffers),
    )


class _Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", c_uint32))


class _Extension(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


class _Registration(Structure):
    _fields_ = (
        *_HEADER,
        ("name", c_char_p),
        ("name_size", c_size_t),
        ("platform", c_char_p),
        ("platform_size", c_size_t),
        ("instantiate", c_void_p),
        ("prepare", c_void_p),
        ("initialize", c_void_p),
        ("execute", c_void_p),
        ("traits", c_uint32),
    )


class _ErrorArguments(Structure):
    _fields_ = (*_HEADER, ("message", c_char_p), ("code", c_int))


Handler = CFUNCTYPE(c_void_p, c_void_p)


def _pieces(file: BinaryIO, start: int, size: int, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    """Read a section bit by bit. Mapping it whole would add some 80 MB to the process's peak memory."""
    for offset in range(0, size, _PIECE):
        yield offset, os.pread(file.fileno(), min(_PIECE + overlap, size - offset), start + offset)


def _symbol_offset(path: str, name: bytes) -> int:
    entry = b"\0" + name + b"\0"
    with open(path, "rb") as file:
        sections_at, section_count = struct.unpack("<40xQ12xH", file.read(62))
        headers = os.pread(file.fileno(), 64 * section_count, sections_at)
        # Of each section header: type, file offset, size, linked section.
        sections = list(struct.iter_unpack("<4xI16xQQI20x", headers))
        for _, start, size, link in (section for section in sections if section[0] == _SYMBOL_TABLE):
            _, names_start, names_size, _ = sections[link]
            names = _pieces(file, names_start, names_size, overlap=len(entry))
            position = next(
                (offset + at + 1 for offset, piece in names if (at := piece.find(entry)) >= 0), -1
            )
            for _, piece in _pieces(file, start, size):
                symbols = np.frombuffer(piece, _SYMBOL)
                for value in symbols["value"][symbols["name"] == position]:
                    return int(value)
    raise DDPXError(f"{path} has no symbol for XLA's FFI. Install the unmodified torch_xla==2.9.0 wheel.")


@functools.cache
def _api() -> _Api:
    path = torch_xla._XLAC.__file__
    # glibc's handle is the library's link map, whose first field is the address that it was loaded at.
    loaded_at = c_size_t.from_address(ctypes.CDLL(path)._handle).value
    getter = CFUNCTYPE(c_void_p)(loaded_at + _symbol_offset(path, b"_ZN3xla3ffi12GetXlaFfiApiEv"))
    return _Api.from_address(getter())


def answer_metadata_query(frame: CallFrame) -> bool:
    """XLA first calls a handler to ask for its ABI version. Answer, and say whether this was that call."""
    if not frame.extension:
        return False
    extension = _Extension.from_address(frame.extension)
    if extension.type != _METADATA_EXTENSION:
        return False
    extension.metadata.contents.version = _api().version
    extension.metadata.contents.traits = 0
    return True


def create_error(message: str) -> int:
    """Make the value that a handler returns to fail its execution."""
    text = message.encode(errors="replace")
    arguments = _ErrorArguments(ctypes.sizeof(_ErrorArguments), None, text, _INTERNAL_ERROR)
    return _api().create_error(ctypes.addressof(arguments))


def register(name: str, handler: Any) -> None:
    """Make `handler` the CPU implementation of the custom call `name`. The caller keeps it alive."""
    target, platform = name.encode(), b"Host"
    request = _Registration(
        struct_size=ctypes.sizeof(_Registration),
        name=target,
        name_size=len(target),
        platform=platform,
        platform_size=len(platform),
        execute=ctypes.cast(handler, c_void_p),
    )
    if _api().register_handler(ctypes.addressof(request)):
        raise DDPXError(f"XLA refused to register the custom call {name!r}.")
