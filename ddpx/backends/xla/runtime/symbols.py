"""Find what torch_xla does not export. Its wheel keeps the symbol table, which the ELF file gives away."""

import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import torch_xla

from ddpx.errors import DDPXError

_SYMBOL_TABLE, _RELOCATIONS, _JUMP_SLOT = 2, 4, 7
_RELOCATION = np.dtype([("place", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SYMBOL = np.dtype([("name", "<u4"), ("info", "<u4"), ("value", "<u8"), ("size", "<u8")])
_PIECE = 2**15 * _SYMBOL.itemsize


def _pieces(file: BinaryIO, start: int, size: int, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    """Read a section bit by bit. Mapping it whole would add some 80 MB to the process's peak memory."""
    for offset in range(0, size, _PIECE):
        yield offset, os.pread(file.fileno(), min(_PIECE + overlap, size - offset), start + offset)


def _sections(file: BinaryIO) -> list[tuple[int, int, int, int]]:
    """Of each: its type, its offset in the file, its size, and the section that it is linked to."""
    sections_at, section_count = struct.unpack("<40xQ12xH", file.read(62))
    return list(struct.iter_unpack("<4xI16xQQI20x", os.pread(file.fileno(), 64 * section_count, sections_at)))


def _symbol_offset(path: str, name: bytes) -> int:
    entry = b"\0" + name + b"\0"
    with open(path, "rb") as file:
        sections = _sections(file)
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


def _loaded_at(path: str) -> int:
    # glibc's handle is the library's link map, whose first field is the address that it was loaded at.
    return ctypes.c_size_t.from_address(ctypes.CDLL(path)._handle).value


def address_of(name: str) -> int:
    path = torch_xla._XLAC.__file__
    return _loaded_at(path) + _symbol_offset(path, name.encode())


def import_slot(path: str, name: str) -> int:
    """Where a loaded library keeps the address of a function that it calls in another."""
    entry = name.encode() + b"\0"
    with open(path, "rb") as file:
        sections, read = _sections(file), functools.partial(os.pread, file.fileno())
        # The linker puts those of calls last.
        _, start, size, link = [section for section in sections if section[0] == _RELOCATIONS][-1]
        _, symbols_start, symbols_size, names = sections[link]
        calls = np.frombuffer(read(size, start), _RELOCATION)
        symbols = np.frombuffer(read(symbols_size, symbols_start), _SYMBOL)[calls["symbol"]]
        is_import = (calls["type"] == _JUMP_SLOT) & (symbols["value"] == 0)
        for place, position in zip(calls["place"][is_import], symbols["name"][is_import], strict=True):
            if read(len(entry), sections[names][1] + int(position)) == entry:
                return _loaded_at(path) + int(place)
    raise DDPXError(f"{path} does not call {name}. Install the unmodified wheels of torch and torch_xla.")
