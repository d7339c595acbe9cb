"""Read text as editors save it: UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ends."""

import codecs
import io
import itertools
from collections.abc import Iterator
from typing import Any

import chardet

from ddpx import storage
from ddpx.errors import DDPXError

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def decode(file: Any, name: object, size: int = 1 << 16) -> Iterator[str]:
    """Yield a binary file's text, `size` bytes at a time, with line ends as "\\n" and no byte-order marks."""
    found = chardet.detect(file.peek(4096)[:4096], include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    encoding = found["encoding"] or "utf-8"  # None for what is no text, which is named below.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for block in itertools.chain(iter(lambda: file.read(size), b""), [b""]):
        try:
            piece = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise DDPXError(
                f"{name}, line {line}, is not valid {encoding.upper()}. Save the file as UTF-8."
            ) from error
        if "\0" in piece:
            raise DDPXError(f"{name} holds zero bytes, so it is not text. Save it as UTF-8 text.")
        line += piece.count("\n")
        # Files joined end to end carry marks in the middle too.
        yield piece.replace("\ufeff", "")


def read_pieces(path: Any, size: int = 1 << 16) -> Iterator[str]:
    """`decode` for a path or a URL."""
    try:
        with storage.at(path).open("rb") as file:
            yield from decode(file, path, size)
    except OSError as error:
        raise DDPXError(f"Cannot read {path}: {error.strerror or error}.") from error
