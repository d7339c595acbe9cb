"""Give every rank a batch at each step, for as long as all ranks together have samples enough.

Ranks' shares of a stream are never quite equal. One that has run out borrows from the others. Each rank
announces what it has read ahead, so all of them work out the same loans, and most steps need no exchange.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

# How many chunks a rank reads ahead, and so announces at a time.
_AHEAD = 8


class Chunk(NamedTuple):
    """What the other ranks know of some collated samples."""

    # For each sample, how many terms it adds to the loss.
    terms: list[int]
    # The rank's reader that made it, and that reader's cursor after it. None for the samples that readers
    # have left over at their ends, which come last.
    reached: tuple[int, list[int]] | None


class Cut(NamedTuple):
    """Some samples of a chunk of `source`'s, for the batch of `target`."""

    source: int
    target: int
    chunk: Chunk
    start: int
    stop: int
    # The chunk's collated samples, on `source` alone.
    samples: Any


def of_all_ranks(own: Any, ranks: int) -> list[Any]:
    gathered = [own] * ranks
    if ranks > 1:
        dist.all_gather_object(gathered, own)
    return gathered


class Dealer:
    """All ranks call its methods together. What it deals does not depend on how far they have read ahead."""

    def __init__(
        self, chunks: Iterator[tuple[Chunk, Any]], batch_size: int, rank: int, skip: list[int]
    ) -> None:
        """`skip` has, for each rank, the number of its first samples that have been used."""
        self._chunks, self._batch_size, self._rank, self._ranks = chunks, batch_size, rank, len(skip)
        self._queues: list[collections.deque[tuple[Chunk, Any]]] = [collections.deque() for _ in skip]
        self._used, self._has_ended = list(skip), [False] * len(skip)
        self._unannounced: list[tuple[Chunk, Any]] = []

    def read_ahead(self, most: int = _AHEAD) -> None:
        room = _AHEAD - len(self._queues[self._rank]) - len(self._unannounced)
        self._unannounced += itertools.islice(self._chunks, max(min(room, most), 0))

    def _announce(self) -> None:
        self.read_ahead()
        own, self._unannounced = self._unannounced, []
        has_ended = len(self._queues[self._rank]) + len(own) < _AHEAD
        news = of_all_ranks(([chunk for chunk, _ in own], has_ended), self._ranks)
        for rank, (chunks, self._has_ended[rank]) in enumerate(news):
            self._queues[rank] += own if rank == self._rank else [(chunk, None) for chunk in chunks]

    def _take(self, source: int, target: int, count: int, cuts: list[Cut]) -> int:
        """Add up to `count` of the source's samples to `cuts`, and return how many are still lacking."""
        queue = self._queues[source]
        while count and (queue or not self._has_ended[source]):
            if not queue:
                self._announce()
                continue
            (chunk, samples), start = queue[0], self._used[source]
            stop = min(start + count, len(chunk.terms))
            if start < stop:
                cuts.append(Cut(source, target, chunk, start, stop, samples))
                count, self._used[source] = count - (stop - start), stop
            if self._used[source] >= len(chunk.terms):
                queue.popleft()
                self._used[source] -= len(chunk.terms)
        return count

    def plan(self, step: int) -> list[Cut] | None:
        """Where the next batch of each rank comes from. None once less than a global batch is left."""
        cuts: list[Cut] = []
        lacking = [self._take(rank, rank, self._batch_size, cuts) for rank in range(self._ranks)]
        # Lenders take turns, so that none runs out long before the others.
        lenders = collections.deque(rank for rank, count in enumerate(lacking) if not count)
        lenders.rotate(-step)
        for target, count in enumerate(lacking):
            while count:
                if not lenders:
                    return None
                if count := self._take(lenders[0], target, count, cuts):
                    lenders.popleft()
                else:
                    lenders.rotate(-1)
        return cuts

    def batch(self, cuts: list[Cut]) -> Any:
        """Carry out a plan, and return this rank's batch."""
        parts = []
        for cut in cuts:
            part = [_samples_of(cut) if cut.source == self._rank else None]
            if cut.source != cut.target:
                dist.broadcast_object_list(part, cut.source)
            if cut.target == self._rank:
                parts += part
        return parts[0] if len(parts) == 1 else tree_map(lambda *each: torch.cat(each), *parts)


def _samples_of(cut: Cut) -> Any:
    if cut.stop - cut.start == len(cut.chunk.terms):
        return cut.samples
    return tree_map(lambda each: each[cut.start : cut.stop].clone(), cut.samples)
