"""Send a library's calls of an imported function through a few instructions of x86-64.

That is the only processor for which torch_xla 2.9.0 has a wheel.
"""

import ctypes
import functools
import mmap
import struct
from ctypes import c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from ddpx.backends.xla.runtime import pointers, symbols
from ddpx.errors import DDPXError
from ddpx.patches import Changes

LIBTORCH = str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
code = bytes.fromhex


def _load(function: Any) -> bytes:
    return code("48 b8") + struct.pack("<Q", ctypes.cast(function, c_void_p).value)  # mov rax, function


def call(function: Any) -> bytes:
    return _load(function) + code("ff d0")  # call rax


def jump(function: Any) -> bytes:
    return _load(function) + code("ff e0")  # jmp rax


@functools.cache
def _executable(instructions: bytes) -> int:
    """The page is never freed, since threads sleep in it until the process ends."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))
    page.write(instructions)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    pointers.protect(address, mmap.PROT_READ | mmap.PROT_EXEC)
    return address


def redirect(changes: Changes, library: str, name: str, instructions: bytes) -> None:
    slot = c_size_t.from_address(symbols.import_slot(library, name))
    try:
        pointers.protect(ctypes.addressof(slot), mmap.PROT_READ | mmap.PROT_WRITE)
        changes.callback(setattr, slot, "value", slot.value)
        slot.value = _executable(instructions)
    except OSError as error:
        raise DDPXError('This system does not let ddpx adapt torch_xla. Use backend="eager".') from error
