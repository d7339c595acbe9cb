"""Deal a stream's rows to its readers, one for each worker of each rank, and shuffle each reader's share.

All follows from the seed and the epoch, so a reader's cursor is five numbers, and memory holds one block.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ddpx.data.rows import Row
from ddpx.data.sources import DataFile

BLOCK_ROWS, _BLOCK_BYTES = 4096, 2**27
# Up to here, summed over the readers, each reads every file. That makes their shares equal.
_BYTES_READ_BY_ALL = 2**30
_SLOTS_A_READER = 64
MOST_HELD_OUT = 1000


class Samples(Protocol):
    """What rows become."""

    @property
    def columns(self) -> Sequence[str]: ...

    def items(self, rows: list[Row]) -> list[Any]:
        """Any number of items for a block of rows, each of which makes one sample."""

    def sample(self, item: Any, seed: int | None) -> Any:
        """`seed` is None for evaluation."""


class StreamState(NamedTuple):
    """Where the present block starts, its number, and how many of its items are used."""

    part: int = 0
    row: int = 0
    dealt: int = 0
    block: int = 0
    used: int = 0


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 8


def block_of(rows: Iterator[tuple[Row, Any]]) -> tuple[list[Row], Any]:
    """The next block, and what came with its last row."""
    block, size, last = [], 0, None
    for row, last in itertools.islice(rows, BLOCK_ROWS):  # noqa: B007
        block.append(row)
        if (size := size + _size(row.fields)) > _BLOCK_BYTES:
            break
    return block, last


@dataclass
class Stream:
    sources: list[DataFile]
    samples: Samples
    # By source, the numbers of the rows that are for validation.
    held_out: dict[int, set[int]] = field(default_factory=dict)

    def hold_out(self, fraction: float) -> Iterator[Row]:
        """Rows at even steps from the start. Only so many, since the rest may be endless."""
        rows = (
            (index, number, row)
            for index, source in enumerate(self.sources)
            for number, row in enumerate(source.read(self.samples.columns))
        )
        step = round(1 / fraction)
        for index, number, row in itertools.islice(rows, 0, step * MOST_HELD_OUT, step):
            self.held_out.setdefault(index, set()).add(number)
            yield row

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    def _parts(self, reader: int, readers: int, order: Sequence[int]) -> list[tuple[int, range]]:
        """The sources that the reader opens, each with the slots whose rows are its own.

        The files lie end to end, and each reader gets an equal length. Those that meet in a file share it.
        """
        if self.size * readers <= _BYTES_READ_BY_ALL:
            own = range(reader * _SLOTS_A_READER, (reader + 1) * _SLOTS_A_READER)
            return [(index, own) for index in order]
        edges, start, parts = [self.size * each // readers for each in (reader, reader + 1)], 0, []
        for index in order:
            size = self.sources[index].size
            first, last = (min(max(edge - start, 0), size) for edge in edges)
            if slots := range(*(each * readers * _SLOTS_A_READER // size for each in (first, last))):
                parts.append((index, slots))
            start += size
        return parts

    def _rows(
        self, reader: int, readers: int, order: Sequence[int], start: StreamState
    ) -> Iterator[tuple[Row, Any]]:
        first_row, dealt = start.row, start.dealt
        for part, (index, slots) in list(enumerate(self._parts(reader, readers, order)))[start.part :]:
            held_out = self.held_out.get(index, ())
            rows = enumerate(self.sources[index].read(self.samples.columns))
            for number, row in itertools.islice(rows, first_row, None):
                if number not in held_out:
                    slot = dealt % readers * _SLOTS_A_READER + dealt // readers % _SLOTS_A_READER
                    dealt += 1
                    if slot in slots:
                        yield row, (part, number + 1, dealt)
            # Readers that share a file must count its rows alike, and only some have read the one before.
            if self.size * readers > _BYTES_READ_BY_ALL:
                dealt = 0
            first_row = 0

    def items(
        self, key: Sequence[int], reader: int, readers: int, start: StreamState
    ) -> Iterator[tuple[Any, int, StreamState]]:
        """Each with its augmentation's seed, and the cursor after it. `key` is the seed and the epoch."""
        order = np.random.default_rng(key).permutation(len(self.sources)).tolist()
        rows = self._rows(reader, readers, order, start)
        while True:
            block, end = block_of(rows)
            if not block:
                return
            random = np.random.default_rng([*key, reader, start.block + 1])
            items = self.samples.items([block[index] for index in random.permutation(len(block))])
            order, seeds = random.permutation(len(items)), random.integers(2**63, size=len(items))
            for used in range(start.used, len(items)):
                yield items[order[used]], int(seeds[used]), start._replace(used=used + 1)
            start = StreamState(*end)._replace(block=start.block + 1)
