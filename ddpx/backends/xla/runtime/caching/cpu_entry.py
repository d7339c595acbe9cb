"""The cache in torch_xla's CPU client, which is no plugin, but C++ linked into the pinned wheel.

This takes the place of one virtual method. On x86-64, a C++ function that returns an object is given the
address for it as a first argument, and one that takes an object by value is given its address.
"""

import ctypes
import functools
from ctypes import CFUNCTYPE, c_size_t, c_void_p
from typing import Any

from ddpx.backends.xla.runtime import pointers, symbols
from ddpx.backends.xla.runtime.caching import compile_cache
from ddpx.host import hardware

_CLIENT = "_ZN3xla13PjRtCpuClient"
_COMPILE = f"{_CLIENT}14CompileAndLoadERKNS_14XlaComputationENS_14CompileOptionsE"
_LOAD = (
    f"{_CLIENT}24LoadSerializedExecutableESt17basic_string_viewIcSt11char_traitsIcEE"
    "St8optionalINS_14CompileOptionsEERKNS_11LoadOptionsE"
)
_SERIALIZE = "_ZNK3xla17PjRtCpuExecutable19SerializeExecutableB5cxx11Ev"
_PROTO_BYTES = "_ZNK6google8protobuf11MessageLite17SerializeAsStringB5cxx11Ev"
_METHODS, _MOST_METHODS = "_ZTVN3xla13PjRtCpuClientE", 96
# The first word of an `absl::StatusOr` that holds a value.
_OK = 1
# An `XlaComputation` is an id and then its proto.
_PROTO_OFFSET = 8
# Larger than any `std::optional` here, all of which are empty when they are zeros.
_EMPTY_BYTES = 2**16
_Compile = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p, c_void_p)
_libc = ctypes.CDLL(None)


def _method(name: str, arguments: int) -> Any:
    return CFUNCTYPE(c_void_p, *[c_void_p] * (arguments + 2))(symbols.address_of(name))


def _take_string(address: int) -> bytes:
    """The contents of the `std::string` there, which is then freed."""
    start, size = (c_size_t * 2).from_address(address)
    contents = bytes((ctypes.c_char * size).from_address(start))
    if start != address + 16:  # A short one lies within the object.
        _libc.free(c_void_p(start))
    return contents


def _install(function: Any, in_place_of: int) -> None:
    methods = (c_size_t * _MOST_METHODS).from_address(symbols.address_of(_METHODS))
    position = list(methods).index(in_place_of)
    pointers.overwrite(ctypes.addressof(methods) + 8 * position, function)


@functools.cache
def route() -> None:
    original, load_serialized = _method(_COMPILE, 2), _method(_LOAD, 4)
    serialize_executable, serialize_proto = _method(_SERIALIZE, 0), _method(_PROTO_BYTES, 0)

    def entry(result: int, client: int, computation: int, options: int) -> int:
        outcome, scratch = (c_size_t * 2).from_address(result), (c_size_t * 5)()

        def describe() -> list[bytes]:
            """With one device, torch_xla's options follow from the program and the flags."""
            serialize_proto(scratch, computation + _PROTO_OFFSET)
            return [_take_string(ctypes.addressof(scratch)), hardware.processor().encode()]

        def load(executable: bytes) -> None:
            empty = ctypes.create_string_buffer(_EMPTY_BYTES)
            load_serialized(result, client, len(executable), executable, empty, empty)
            if outcome[0] != _OK:
                raise RuntimeError("XLA refused it")

        def compile() -> bool:
            original(result, client, computation, options)
            return outcome[0] == _OK

        def serialize() -> bytes:
            serialize_executable(scratch, outcome[1])
            if scratch[0] != _OK:
                raise RuntimeError("XLA cannot serialize it")
            return _take_string(ctypes.addressof(scratch) + 8)

        compile_cache.load_or_compile(describe, load, compile, serialize)
        return result

    _install(_Compile(entry), in_place_of=ctypes.cast(original, c_void_p).value or 0)
