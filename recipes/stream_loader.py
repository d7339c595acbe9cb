"""A training loader over a stream: all ranks end an epoch at the same batch, and a resume is exact."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ddpx.errors import DDPXError

from .data import run_seed
from .stream import Place, Stream

log = logging.getLogger(__name__)
# Ranks tell one another this many batches ahead that they have them.
_AHEAD = 8


def _itself(batch: Any) -> Any:
    return batch


@dataclass
class _Batches(IterableDataset):
    """A loader asks its workers in turn from the first, which therefore takes the share that is next."""

    stream: Stream
    key: list[int]
    batch_size: int
    rank: int
    ranks: int
    places: list[Place]
    turn: int

    def __iter__(self) -> Iterator[tuple[int, Place, Any]]:
        worker, shares = get_worker_info(), len(self.places)
        share = (self.turn + (worker.id if worker else 0)) % shares
        items = self.stream.items(
            self.key, self.rank * shares + share, self.ranks * shares, self.places[share]
        )
        while len(batch := list(itertools.islice(items, self.batch_size))) == self.batch_size:
            samples = [self.stream.samples.sample(item, seed) for item, seed, _ in batch]
            yield share, batch[-1][2], default_collate(samples)


@dataclass(kw_only=True)
class StreamLoader:
    stream: Stream
    batch_size: int
    workers: int
    rank: int
    ranks: int
    accumulated: int
    epoch: Callable[[], int]
    # How many of the epoch's batches a checkpoint is to count as done, at most.
    trained: Callable[[], float] = lambda: math.inf
    # For a loss that is a sum: how many terms a batch has. The batch gets factors that make it a mean.
    count_terms: Callable[[Any], int] | None = None

    def __post_init__(self) -> None:
        self._shares = max(self.workers, 1)
        self._state: dict[str, Any] = {}
        self._state_before = self._state
        self._loaded: dict[str, Any] | None = None

    def _of_all_ranks(self, own: Any) -> list[Any]:
        gathered = [own] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(gathered, own)
        return gathered

    def count(self) -> int:
        """The batches of the first epoch, by reading it."""
        readers = range(self.rank * self._shares, (self.rank + 1) * self._shares)
        shares = (
            self.stream.items([run_seed(), 0], each, self.ranks * self._shares, Place()) for each in readers
        )
        return min(self._of_all_ranks(sum(sum(1 for _ in share) // self.batch_size for share in shares)))

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (
            self._state_before if self._state.get("done", 0) > self.trained() else self._state
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def _start(self) -> dict[str, Any]:
        loaded, self._loaded = self._loaded or {}, None
        layout = [self.ranks, self._shares, len(self.stream.sources), self.stream.size, run_seed()]
        if loaded.get("epoch") == self.epoch():
            if loaded["layout"] == layout:
                return loaded
            log.warning(
                "The replicas, workers, files or seed have changed, so the epoch starts its data again."
            )
        places = torch.zeros(self.ranks, self._shares, len(Place._fields), dtype=torch.int64, device="cpu")
        return {
            "epoch": self.epoch(),
            "layout": layout,
            "places": places,
            "turns": [0] * self.ranks,
            "done": 0,
        }

    def __iter__(self) -> Iterator[Any]:
        self._state = self._state_before = self._start()
        return self._epoch(self._state)

    def _epoch(self, state: dict[str, Any]) -> Iterator[Any]:
        """The state has every rank's places, since Lightning's own strategies save the first rank's alone."""
        places = [Place(*each) for each in state["places"][self.rank].tolist()]
        batches = _Batches(
            self.stream,
            [run_seed(), state["epoch"]],
            self.batch_size,
            self.rank,
            self.ranks,
            places,
            state["turns"][self.rank],
        )
        loader = iter(
            DataLoader(
                batches, None, num_workers=self.workers, collate_fn=_itself, generator=torch.Generator()
            )
        )
        ahead = math.ceil(_AHEAD / self.accumulated) * self.accumulated
        # The first stretch ends with an update, if a resume starts within one.
        waiting = list(itertools.islice(loader, ahead - state["done"] % self.accumulated))
        while True:
            own = [
                (share, list(place), self.count_terms(batch) if self.count_terms else 0)
                for share, place, batch in waiting
            ]
            steps = list(zip(*self._of_all_ranks(own), strict=False))
            if not steps:
                if not state["done"]:
                    raise DDPXError(
                        f"The data has too few samples to give each of {self.ranks} replicas a batch of "
                        f"{self.batch_size}. Lower data.batch_size or data.num_workers."
                    )
                return
            terms, first = [sum(each[2] for each in step) for step in steps], state["done"]
            for offset, step in enumerate(steps):
                batch = waiting.pop(0)[2]
                if self.count_terms:
                    start = offset - (first + offset) % self.accumulated
                    batch |= self._factors(
                        terms[offset], sum(terms[max(start, 0) : start + self.accumulated])
                    )
                waiting += itertools.islice(loader, 1)
                self._state_before, state = state, _after(state, step)
                self._state = state
                yield batch
            waiting += itertools.islice(loader, max(ahead - len(waiting), 0))

    def _factors(self, in_batch: int, in_update: int) -> dict[str, torch.Tensor]:
        """Ranks average their gradients, and Lightning divides each loss by the batches that accumulate."""
        factors = {
            "batch_factor": self.ranks / max(in_batch, 1),
            "update_factor": self.ranks * self.accumulated / max(in_update, 1),
        }
        return {name: torch.tensor(value) for name, value in factors.items()}


def _after(state: dict[str, Any], step: tuple[tuple[int, list[int], int], ...]) -> dict[str, Any]:
    shares, reached, _ = map(list, zip(*step, strict=True))
    places = state["places"].clone()
    places[list(range(len(step))), shares] = places.new_tensor(reached)
    return state | {"places": places, "turns": [share + 1 for share in shares], "done": state["done"] + 1}
