"""A training loader over a stream. An epoch leaves out less than one global batch, and a resume is exact."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ddpx.data.dealing import Chunk, Cut, Dealer, of_all_ranks
from ddpx.data.stream import Stream, StreamState
from ddpx.errors import DDPXError

log = logging.getLogger(__name__)
State = dict[str, Any]


@dataclass
class _Batches(IterableDataset):
    """A loader always starts with its first worker, so that one acts as the reader whose `turn` it is."""

    stream: Stream
    key: list[int]
    batch_size: int
    rank: int
    ranks: int
    cursors: list[StreamState]
    turn: int
    count_terms: Callable[[Any], int] | None

    def __iter__(self) -> Iterator[tuple[int, StreamState, list[int], Any]]:
        worker, readers = get_worker_info(), len(self.cursors)
        reader = (self.turn + (worker.id if worker else 0)) % readers
        number = self.rank * readers + reader
        items = self.stream.items(self.key, number, self.ranks * readers, self.cursors[reader])
        while batch := list(itertools.islice(items, self.batch_size)):
            samples = [self.stream.samples.sample(item, seed) for item, seed, _ in batch]
            terms = [self.count_terms(each) if self.count_terms else 0 for each in samples]
            yield reader, batch[-1][2], terms, default_collate(samples)


@dataclass(kw_only=True)
class StreamLoader:
    stream: Stream
    batch_size: int
    workers: int
    rank: int
    ranks: int
    accumulated: int
    epoch: Callable[[], int]
    seed: int = 0
    # How many of the epoch's batches a checkpoint is to count as done, at most.
    trained: Callable[[], float] = lambda: math.inf
    # For a loss that is a sum: how many terms a sample has. The batch gets factors that make it a mean.
    count_terms: Callable[[Any], int] | None = None

    def __post_init__(self) -> None:
        self._readers = max(self.workers, 1)
        self._state: State = {}
        self._state_before = self._state
        self._loaded: State | None = None

    def count(self) -> int:
        """The batches of the first epoch, by reading it."""
        own = range(self.rank * self._readers, (self.rank + 1) * self._readers)
        key, readers = [self.seed, 0], self.ranks * self._readers
        items = sum(1 for each in own for _ in self.stream.items(key, each, readers, StreamState()))
        samples = sum(of_all_ranks(items, self.ranks))
        return samples // (self.batch_size * self.ranks)

    def state_dict(self) -> State:
        is_ahead = self._state.get("done", 0) > self.trained()
        return self._loaded or (self._state_before if is_ahead else self._state)

    def load_state_dict(self, state: State) -> None:
        self._loaded = state

    def _start(self) -> State:
        """The state has every rank's cursors, since Lightning's own strategies save only rank 0's."""
        loaded, self._loaded = self._loaded or {}, None
        layout = [self.ranks, self._readers, len(self.stream.sources), self.stream.size, self.seed]
        shape = self.ranks, self._readers, len(StreamState._fields)
        state = {
            "epoch": self.epoch(),
            "layout": layout,
            "done": 0,
            # Each reader's cursor, the reader whose turn is next, and the samples used beyond those cursors.
            "places": torch.zeros(shape, dtype=torch.int64, device="cpu"),
            "turns": [0] * self.ranks,
            "skip": [0] * self.ranks,
            # The terms of the present update's batches that are done.
            "terms": 0,
        }
        if loaded.get("epoch") == self.epoch():
            if loaded["layout"] == layout:
                return state | loaded
            log.warning("The replicas, workers, files or seed differ, so the epoch starts its data again.")
        return state

    def __iter__(self) -> Iterator[Any]:
        self._state = self._state_before = self._start()
        return self._epoch(self._state)

    def _chunks(self, state: State) -> Iterator[tuple[Chunk, Any]]:
        """This rank's samples: its workers' whole batches in turn, and then what each has left."""
        batches = _Batches(
            self.stream,
            [self.seed, state["epoch"]],
            self.batch_size,
            self.rank,
            self.ranks,
            [StreamState(*each) for each in state["places"][self.rank].tolist()],
            state["turns"][self.rank],
            self.count_terms,
        )
        left = {}
        for reader, cursor, terms, samples in DataLoader(
            batches, None, num_workers=self.workers, collate_fn=tuple, generator=torch.Generator()
        ):
            if len(terms) == self.batch_size:
                yield Chunk(terms, (reader, list(cursor))), samples
            else:
                left[reader] = Chunk(terms, None), samples
        yield from (left[reader] for reader in sorted(left))

    def _epoch(self, state: State) -> Iterator[Any]:
        dealer = Dealer(self._chunks(state), self.batch_size, self.rank, state["skip"])
        plans = itertools.takewhile(bool, map(dealer.plan, itertools.count(state["done"])))
        # A mean over an update needs all of its batches planned first.
        together = self.accumulated if self.count_terms else 1
        while update := list(filter(None, itertools.islice(plans, together - state["done"] % together))):
            if state["done"] % together == 0:
                state = state | {"terms": 0}
            terms = state["terms"] + sum(map(_terms, update))
            while update:
                batch = dealer.batch(cuts := update.pop(0))
                if self.count_terms:
                    batch |= self._factors(_terms(cuts), terms)
                dealer.read_ahead(1)
                self._state_before = self._state
                self._state = state = _after(state, cuts)
                yield batch
        if not state["done"]:
            raise DDPXError(
                f"The data has too few samples to give each of {self.ranks} replicas a batch of "
                f"{self.batch_size}. Lower data.batch_size."
            )

    def _factors(self, in_batch: int, in_update: int) -> dict[str, torch.Tensor]:
        """Ranks average their gradients, and Lightning divides each loss by the batches that accumulate."""
        factors = {
            "batch_factor": self.ranks / max(in_batch, 1),
            "update_factor": self.ranks * self.accumulated / max(in_update, 1),
        }
        return {name: torch.tensor(value) for name, value in factors.items()}


def _terms(cuts: list[Cut]) -> int:
    return sum(sum(cut.chunk.terms[cut.start : cut.stop]) for cut in cuts)


def _after(state: State, cuts: list[Cut]) -> State:
    cursors, turns, skip = state["places"].clone(), list(state["turns"]), list(state["skip"])
    for cut in cuts:
        skip[cut.source] += cut.stop - cut.start
        if cut.chunk.reached and cut.stop == len(cut.chunk.terms):
            reader, cursor = cut.chunk.reached
            cursors.numpy()[cut.source, reader] = cursor
            turns[cut.source], skip[cut.source] = reader + 1, 0
    changed = {"places": cursors, "turns": turns, "skip": skip}
    return state | changed | {"done": state["done"] + 1, "terms": state["terms"] + _terms(cuts)}
