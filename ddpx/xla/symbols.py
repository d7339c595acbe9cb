"""Find what torch_xla does not export. Its wheel keeps the symbol table, which the ELF file gives away."""

import ctypes
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import torch_xla

from ddpx.errors import DDPXError

_SYMBOL_TABLE = 2
_SYMBOL = np.dtype([("name", "<u4"), ("info", "<u4"), ("value", "<u8"), ("size", "<u8")])
_PIECE = 2**15 * _SYMBOL.itemsize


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
    raise DDPXError(f"{path} lacks {name.decode()}. Install the unmodified torch_xla==2.9.0 wheel.")


def address_of(name: str) -> int:
    path = torch_xla._XLAC.__file__
    # glibc's handle is the library's link map, whose first field is the address that it was loaded at.
    loaded_at = ctypes.c_size_t.from_address(ctypes.CDLL(path)._handle).value
    return loaded_at + _symbol_offset(path, name.encode())
