"""The cache at a PJRT plugin's own entry for compiling, as on a TPU and a GPU."""

import ctypes
import functools
import os

from ddpx.backends.xla.runtime import pjrt_table
from ddpx.backends.xla.runtime.caching import compile_cache
from ddpx.backends.xla.runtime.pjrt_table import Entry
from ddpx.host import hardware

_Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _target(library: str, client: int) -> bytes:
    """The plugin, and each device of the job with its place in the topology."""
    call = functools.partial(pjrt_table.call, library, results=2)
    texts = [str(os.path.getsize(library)).encode(), ctypes.string_at(*call(Entry.PLATFORM_VERSION, client))]
    address, count = call(Entry.DEVICES, client)
    for device in (ctypes.c_size_t * count).from_address(address):
        (description,) = call(Entry.DEVICE_DESCRIPTION, device, results=1)
        texts += [
            ctypes.string_at(*call(each, description)) for each in (Entry.DEVICE_KIND, Entry.DEVICE_TEXT)
        ]
    return b"\0".join([*texts, hardware.processor().encode() if b"cpu" in texts else b""])


@functools.cache
def route(library: str) -> None:
    call = functools.partial(pjrt_table.call, library)

    def entry(address: int) -> int | None:
        fields, errors = pjrt_table.fields(address, 5), []
        client, program, options, options_size = fields[:4]

        def describe() -> list[bytes]:
            code = ctypes.string_at(*pjrt_table.fields(program, 2))
            return [code, ctypes.string_at(options, options_size), _target(library, client)]

        def load(executable: bytes) -> None:
            start = ctypes.cast(ctypes.c_char_p(executable), ctypes.c_void_p).value or 0
            fields[4] = call(Entry.DESERIALIZE_AND_LOAD, client, start, len(executable), results=3)[0]

        def compile() -> bool:
            errors.append(original(address))
            return not errors[0]

        def serialize() -> bytes:
            (executable,) = call(Entry.GET_EXECUTABLE, fields[4], results=1)
            try:
                start, size, holder, free = call(Entry.SERIALIZE, executable, results=4)
            finally:
                call(Entry.DESTROY_EXECUTABLE, executable)
            try:
                return bytes((ctypes.c_char * size).from_address(start))
            finally:
                _Deleter(free)(holder)

        compile_cache.load_or_compile(describe, load, compile, serialize)
        return errors[0] if errors else None

    original = pjrt_table.replace(library, Entry.COMPILE, entry)
