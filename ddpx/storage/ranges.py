"""Read a file at a URL by ranges, so that a request that fails is all that is repeated."""

import io
import os
import time
from collections.abc import Callable
from typing import Any

from ddpx.storage import calls

FEWEST_BYTES, _MOST_BYTES = 2**16, 2**25


class Ranges(io.RawIOBase):
    """A file whose read-ahead grows with the run of sequential reads, while the store answers quickly."""

    # The last failure to fetch, which torch's reader hides behind an error of its own.
    failure: OSError | None = None

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._block, self._block_start, self._in_a_row, self._most = memoryview(b""), 0, 0, 2**20

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def _fetch_block(self, wanted: int) -> None:
        start, began = self._position, time.monotonic()
        if start != self._block_start + len(self._block):
            self._in_a_row = 0
        length = min(max(wanted, self._in_a_row, FEWEST_BYTES), self._most, self._size - start)
        try:
            self._block, self._block_start = memoryview(self._fetch(start, start + length)), start
        except OSError as error:
            self.failure = error
            raise
        self._in_a_row += length
        if time.monotonic() - began > calls.timeout() / 4:
            self._most = max(length // 2, FEWEST_BYTES)
        else:
            self._most = min(max(self._most, 2 * length), _MOST_BYTES)

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size or not len(buffer):
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            self._fetch_block(len(buffer))
        data = self._block[self._position - self._block_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(min(max(self._size - self._position, 0), _MOST_BYTES)), b""))
