"""Let a plugin's processes exchange their topology and NCCL's ids through the job's own store.

torch_xla would start XLA's coordinator for that, and never shut it down. Its heartbeats then abort a healthy
job whose ranks end at different times.
"""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ddpx.backends.xla.runtime import pjrt_table

_NOT_FOUND, _UNAVAILABLE = 5, 14
_POLL_SECONDS = 0.01
_MakeError = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t)
_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
# The fields of the arguments to create a client.
_GET, _PUT, _TRY_GET = 2, 4, 7


def _error(maker: int, code: int, message: str) -> Any:
    text = message.encode()
    return _MakeError(ctypes.c_void_p.from_address(maker).value or 0)(code, text, len(text))


def _hand_over(value: bytes) -> tuple[int, int, int]:
    """The address, the length, and the function by which the plugin frees it."""
    address = _libc.malloc(len(value) or 1)
    ctypes.memmove(address, value, len(value))
    return address, len(value), ctypes.cast(_libc.free, ctypes.c_void_p).value or 0


def serve(library: str, store: dist.Store, reason_to_give_up: Callable[[float], str | None]) -> None:
    """For the client that starts next. `reason_to_give_up` is given the time at which a wait began."""

    def key_of(fields: Any) -> str:
        return "pjrt/" + ctypes.string_at(*fields[:2]).hex()

    def get(fields: Any) -> tuple[int, str] | None:
        started = time.monotonic()
        # The store's own wait would keep its one connection from every other thread.
        while not store.check([key_of(fields)]):
            if reason := reason_to_give_up(started):
                return _UNAVAILABLE, reason
            time.sleep(_POLL_SECONDS)
        fields[5:8] = _hand_over(store.get(key_of(fields)))
        return None

    def try_get(fields: Any) -> tuple[int, str] | None:
        if not store.check([key_of(fields)]):
            return _NOT_FOUND, "no rank has set this key"
        fields[4:7] = _hand_over(store.get(key_of(fields)))
        return None

    def put(fields: Any) -> None:
        store.set(key_of(fields), ctypes.string_at(*fields[2:4]))  # type: ignore[arg-type]

    def callback(action: Callable[[Any], tuple[int, str] | None], error_maker: int) -> Any:
        def run(address: int) -> int | None:
            fields = pjrt_table.fields(address, 8)
            try:
                failure = action(fields)
            except BaseException as error:  # ctypes would print it and report success.
                failure = _UNAVAILABLE, f"{type(error).__name__}: {error}"
            return _error(fields[error_maker], *failure) if failure else None

        return pjrt_table.Function(run)

    callbacks = {_GET: callback(get, 3), _PUT: callback(put, 4), _TRY_GET: callback(try_get, 2)}

    def create_client(address: int) -> int | None:
        fields = pjrt_table.fields(address, _TRY_GET + 1)
        for position, function in callbacks.items():
            fields[position] = ctypes.cast(function, ctypes.c_void_p).value
        return original(address)

    original = pjrt_table.replace(library, pjrt_table.Entry.CREATE_CLIENT, create_client)
