"""Read text as editors save it: UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ends."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from ddpx.errors import DDPXError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    # With no mark, UTF-16 shows by the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_pieces(path: Path, size: int = 1 << 16) -> Iterator[str]:
    """Yield a file's text, `size` bytes at a time, with line ends as "\\n" and no byte-order marks."""
    try:
        with open(path, "rb") as file:
            encoding = _encoding(file.peek(4096)[:4096])
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            line, more = 1, True
            while more:
                more = bool(block := file.read(size))
                try:
                    piece = decoder.decode(block, final=not more)
                except UnicodeDecodeError as error:
                    line += error.object[: error.start].count(b"\n")
                    raise DDPXError(
                        f"{path}, line {line}, is not valid {encoding.upper()}. Save the file as UTF-8."
                    ) from error
                if "\0" in piece:
                    raise DDPXError(f"{path} holds zero bytes, so it is not text. Save it as UTF-8 text.")
                line += piece.count("\n")
                # Files joined end to end carry marks in the middle too.
                yield piece.replace("\ufeff", "")
    except OSError as error:
        raise DDPXError(f"Cannot read {path}: {error.strerror}.") from error
