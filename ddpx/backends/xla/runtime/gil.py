"""Release the GIL whenever torch_xla puts a thread to sleep.

A graph on a CPU runs Python, so a thread that waits for it with the GIL waits for ever. Such waits cannot be
listed: freeing any tensor waits for the graph that its buffer was donated to. But each ends in one of two
calls, abseil's futex or C++'s condition variable. This redirects the libraries' imports of those two.

XLA's own threads make the same calls, and must not need the GIL for that. Hence machine code, for x86-64,
the only processor that torch_xla 2.9.0 has a wheel for.
"""

import ctypes
import functools
import mmap
import struct
import sys
from ctypes import c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
import torch_xla

from ddpx.backends.xla.runtime import pointers, symbols
from ddpx.errors import DDPXError
from ddpx.patches import Changes

_CONDITION_WAIT = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
_CURRENT_THREAD = (
    "PyThreadState_GetUnchecked" if sys.version_info >= (3, 13) else "_PyThreadState_UncheckedGet"
)
_libc = ctypes.CDLL(None)
_code = bytes.fromhex


def _load(function: Any) -> bytes:
    return _code("48 b8") + struct.pack("<Q", ctypes.cast(function, c_void_p).value)  # mov rax, function


def _call(function: Any) -> bytes:
    return _load(function) + _code("ff d0")  # call rax


def _jump(function: Any) -> bytes:
    return _load(function) + _code("ff e0")  # jmp rax


def _if_equal(block: bytes) -> bytes:
    return _code("75") + struct.pack("b", len(block)) + block  # jne past the block


def _unless_equal(block: bytes) -> bytes:
    return _code("74") + struct.pack("b", len(block)) + block  # je past the block


def _without_gil(function: Any, before_taking: bytes = b"", after_taking: bytes = b"") -> bytes:
    """Call `function`, with up to 7 integer arguments. The extra code finds the second at [rsp + 8]."""
    python = ctypes.pythonapi
    restore_arguments = _code("5f 5e 5a 59 41 58 41 59")  # pop rdi, rsi, rdx, rcx, r8, r9
    call_as_it_is = restore_arguments + _code("5b") + _jump(function)  # pop rbx
    return b"".join(
        [
            _code("53 41 51 41 50 51 52 56 57"),  # push rbx, r9, r8, rcx, rdx, rsi, rdi
            # Not `PyGILState_Check`, which says yes to every thread once Python has shut down.
            _call(python.PyGILState_GetThisThreadState),
            _code("48 89 c3 48 85 c0"),  # mov rbx, rax; test rax, rax
            _if_equal(call_as_it_is),
            _call(python[_CURRENT_THREAD]),
            _code("48 39 d8"),  # cmp rax, rbx
            _unless_equal(call_as_it_is),
            _call(python.PyEval_SaveThread),
            restore_arguments,
            _code("56 ff 74 24 18"),  # push rsi; push [rsp + 24], the seventh argument
            _call(function),
            _code("48 89 04 24"),  # mov [rsp], rax
            before_taking,
            _code("48 89 df"),  # mov rdi, rbx
            _call(python.PyEval_RestoreThread),  # It keeps errno.
            after_taking,
            _code("58 5e 5b c3"),  # pop rax, rsi, rbx; ret
        ]
    )


def _syscall() -> bytes:
    return b"".join(
        [
            _code("81 ff ca 00 00 00"),  # cmp edi, SYS_futex
            _unless_equal(_jump(_libc.syscall)),
            _code("89 d0 83 e0 7f 83 f8 01"),  # mov eax, edx; and eax, 127; cmp eax, FUTEX_WAKE
            _if_equal(_jump(_libc.syscall)),
            _without_gil(_libc.syscall),
        ]
    )


def _condition_wait() -> bytes:
    """It returns with its mutex, which the GIL's holder may want. Callers test their condition afterwards."""
    mutex = _code("48 8b 7c 24 08 48 8b 3f")  # mov rdi, [rsp + 8]; mov rdi, [rdi]
    unlock, lock = (mutex + _call(each) for each in (_libc.pthread_mutex_unlock, _libc.pthread_mutex_lock))
    return _without_gil(ctypes.CDLL("libstdc++.so.6")[_CONDITION_WAIT], unlock, lock)


@functools.cache
def _executable(code: bytes) -> int:
    """The page is never freed, since threads sleep in it until the process ends."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))
    page.write(code)
    pointers.protect(
        address := ctypes.addressof(ctypes.c_char.from_buffer(page)), mmap.PROT_READ | mmap.PROT_EXEC
    )
    return address


def release_while_asleep(changes: Changes) -> None:
    xla = torch_xla._XLAC.__file__
    # It has the lock that a launch holds on the device.
    core = str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    for library, name, code in (
        (xla, "syscall", _syscall()),
        (xla, _CONDITION_WAIT, _condition_wait()),
        (core, _CONDITION_WAIT, _condition_wait()),
    ):
        slot = c_size_t.from_address(symbols.import_slot(library, name))
        try:
            pointers.protect(ctypes.addressof(slot), mmap.PROT_READ | mmap.PROT_WRITE)
            changes.callback(setattr, slot, "value", slot.value)
            slot.value = _executable(code)
        except OSError as error:
            raise DDPXError('This system does not let ddpx adapt torch_xla. Use backend="eager".') from error
