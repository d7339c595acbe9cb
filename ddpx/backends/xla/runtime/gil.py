"""Release the GIL whenever torch_xla puts a thread to sleep.

A graph on a CPU runs Python, so a thread that waits for it with the GIL waits for ever. Such waits cannot be
listed: freeing any tensor waits for the graph that its buffer was donated to. But each ends in one of two
calls, abseil's futex or C++'s condition variable. This redirects the libraries' imports of those two.

XLA's own threads make the same calls, and must not need the GIL for that. Hence machine code.
"""

import ctypes
import struct
import sys
from typing import Any

import torch_xla

from ddpx.backends.xla.runtime.machine_code import LIBTORCH, call, code, jump, redirect
from ddpx.patches import Changes

_CONDITION_WAIT = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
_CURRENT_THREAD = (
    "PyThreadState_GetUnchecked" if sys.version_info >= (3, 13) else "_PyThreadState_UncheckedGet"
)
_libc = ctypes.CDLL(None)


def _if_equal(block: bytes) -> bytes:
    return code("75") + struct.pack("b", len(block)) + block  # jne past the block


def _unless_equal(block: bytes) -> bytes:
    return code("74") + struct.pack("b", len(block)) + block  # je past the block


def _without_gil(function: Any, before_taking: bytes = b"", after_taking: bytes = b"") -> bytes:
    """Call `function`, with up to 7 integer arguments. The extra code finds the second at [rsp + 8]."""
    python = ctypes.pythonapi
    restore_arguments = code("5f 5e 5a 59 41 58 41 59")  # pop rdi, rsi, rdx, rcx, r8, r9
    call_as_it_is = restore_arguments + code("5b") + jump(function)  # pop rbx
    return b"".join(
        [
            code("53 41 51 41 50 51 52 56 57"),  # push rbx, r9, r8, rcx, rdx, rsi, rdi
            # Not `PyGILState_Check`, which says yes to every thread once Python has shut down.
            call(python.PyGILState_GetThisThreadState),
            code("48 89 c3 48 85 c0"),  # mov rbx, rax; test rax, rax
            _if_equal(call_as_it_is),
            call(python[_CURRENT_THREAD]),
            code("48 39 d8"),  # cmp rax, rbx
            _unless_equal(call_as_it_is),
            call(python.PyEval_SaveThread),
            restore_arguments,
            code("56 ff 74 24 18"),  # push rsi; push [rsp + 24], the seventh argument
            call(function),
            code("48 89 04 24"),  # mov [rsp], rax
            before_taking,
            code("48 89 df"),  # mov rdi, rbx
            call(python.PyEval_RestoreThread),  # It keeps errno.
            after_taking,
            code("58 5e 5b c3"),  # pop rax, rsi, rbx; ret
        ]
    )


def _syscall() -> bytes:
    return b"".join(
        [
            code("81 ff ca 00 00 00"),  # cmp edi, SYS_futex
            _unless_equal(jump(_libc.syscall)),
            code("89 d0 83 e0 7f 83 f8 01"),  # mov eax, edx; and eax, 127; cmp eax, FUTEX_WAKE
            _if_equal(jump(_libc.syscall)),
            _without_gil(_libc.syscall),
        ]
    )


def _condition_wait() -> bytes:
    """It returns with its mutex, which the GIL's holder may want. Callers test their condition afterwards."""
    mutex = code("48 8b 7c 24 08 48 8b 3f")  # mov rdi, [rsp + 8]; mov rdi, [rdi]
    unlock, lock = (mutex + call(each) for each in (_libc.pthread_mutex_unlock, _libc.pthread_mutex_lock))
    return _without_gil(ctypes.CDLL("libstdc++.so.6")[_CONDITION_WAIT], unlock, lock)


def release_while_asleep(changes: Changes) -> None:
    redirect(changes, torch_xla._XLAC.__file__, "syscall", _syscall())
    # torch's has the lock that a launch holds on the device.
    for library in (torch_xla._XLAC.__file__, LIBTORCH):
        redirect(changes, library, _CONDITION_WAIT, _condition_wait())
