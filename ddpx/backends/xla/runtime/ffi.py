"""XLA's foreign function interface, as ctypes structures.

The interface is a versioned C ABI (xla/ffi/api/c_api.h), but torch_xla does not export the function
that returns it.
"""

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from ddpx.backends.xla.runtime import symbols
from ddpx.errors import DDPXError

_HEADER: list[Any] = [("struct_size", c_size_t), ("extension", c_void_p)]
_METADATA_EXTENSION = 1
_INTERNAL_ERROR = 13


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


@functools.cache
def _api() -> _Api:
    return _Api.from_address(CFUNCTYPE(c_void_p)(symbols.address_of("_ZN3xla3ffi12GetXlaFfiApiEv"))())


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
