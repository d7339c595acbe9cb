"""How far one training loader has been read, and how to bring a new one to the same batch."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.types import _Stateful
from torch.utils.data import DataLoader, IterableDataset

from ddpx.libraries import datasets
from ddpx.log import log

# The random generators, and the epochs that `set_epoch` gave: all that decides what a loader yields.
Context = dict[str, Any]
CursorState = dict[str, Any]

_QUIET_SKIP = 100
# Past this, reading a shuffled stream again could take longer than a preemptible machine lasts.
MOST_BATCHES_TO_REFILL_A_BUFFER = 10_000
_END = object()


def say_if_slow(batches: int, has_a_stream: bool) -> None:
    if batches > _QUIET_SKIP or has_a_stream:
        log.info(
            f"Reading {batches} batches again to find the place. A loader that does not start over "
            "loses them: give it state_dict and load_state_dict."
        )


def epoch_of(owner: Any) -> int | None:
    """The epoch that the owner's `set_epoch` was last given."""
    epoch = getattr(owner, "epoch", getattr(owner, "_epoch", None))
    return epoch if type(epoch) is int else None


class _Pass:
    """One iterator of a cursor's loader."""

    def __init__(self, cursor: "Cursor", batches: Iterator[Any]) -> None:
        self._cursor, self._batches = cursor, batches

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        cursor = self._cursor
        if not cursor.taken and "first_batch" not in cursor.start:
            cursor.start["first_batch"] = cursor.context()  # Samplers draw their seed only now.
        batch = next(self._batches, _END)
        if cursor.may_be_at_its_end:
            cursor.may_be_at_its_end = False
            if batch is _END:
                self._batches = iter(cursor.loader)
                batch = next(self._batches, _END)
        if batch is _END:
            cursor.is_exhausted = cursor.has_ended = True
            raise StopIteration
        cursor.taken += 1
        return batch


class Cursor:
    """Stands for a loader in Lightning's `CombinedLoader`, which may read it several times in an epoch."""

    def __init__(self, loader: Any, context: Callable[[], Context], restore: Callable[[Any], None]) -> None:
        self.loader, self.context, self._restore = loader, context, restore
        batch_sampler = getattr(loader, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
        wrappers: list[Any] = [each for each in samplers if isinstance(each, DistributedSamplerWrapper)]
        self.samplers, self.wrapped_samplers = samplers, [each.dataset._sampler for each in wrappers]
        dataset = getattr(loader, "dataset", loader)
        self.is_stream = isinstance(dataset, IterableDataset | Iterator)
        self._datasets = [dataset, *getattr(dataset, "__dict__", {}).values()]
        owners = [loader, batch_sampler, *samplers, *self.wrapped_samplers, *self._datasets]
        self.epoch_owners = [each for each in owners if callable(getattr(type(each), "set_epoch", None))]
        # Lightning's wrapper around a sampler hides that sampler's state from a stateful loader.
        self.has_state = isinstance(loader, _Stateful) and not wrappers
        self._state_outlasts_a_pass = not isinstance(loader, DataLoader) or any(
            isinstance(each, _Stateful) and not datasets.is_stream(each) for each in (dataset, *samplers)
        )
        # If so, its state is always needed. For other loaders it only saves time.
        self._may_not_start_over = self.is_stream or not isinstance(loader, DataLoader)
        # The context in which the present pass started.
        self.start: dict[str, Any] = {}
        self.taken, self.is_exhausted = 0, False
        # Whether any pass of this epoch has ended.
        self.has_ended = False
        # Given the state at a pass's end, some loaders first finish that pass, which has nothing left.
        self.may_be_at_its_end = False
        self._before_last_fetch: CursorState | None = None
        self._prepared: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if (prepared := self._prepared) is not None:
            self._prepared = None
            return prepared
        self.start = {"iterator": self.context(), "reuses_workers": has_waiting_workers(self.loader)}
        self.taken, self.is_exhausted = 0, False
        return _Pass(self, iter(self.loader))

    def hold_back(self) -> None:
        """The next iterator is empty, and leaves the loader alone."""
        self._prepared = iter(())

    def begin_epoch(self) -> None:
        self.has_ended, self._before_last_fetch = False, None

    # Saving

    def snapshot(self, with_state: bool = True) -> CursorState:
        if self.is_exhausted:
            return self.last_snapshot() | {"is_exhausted": True}
        return self._snapshot(with_state)

    def _snapshot(self, with_state: bool) -> CursorState:
        state = copy.deepcopy(self.loader.state_dict()) if with_state and self.has_state else None
        return {"start": self.start, "taken": self.taken, "state": state, "has_ended": self.has_ended}

    def before_fetch(self, with_state: bool) -> CursorState:
        snapshot = self.snapshot(with_state or self._may_not_start_over)
        if not self.is_exhausted:
            self._before_last_fetch = snapshot
        return snapshot

    def last_snapshot(self) -> CursorState:
        """The snapshot of a finished pass: the state before its last fetch, and how to repeat that fetch.

        The state after it would not say whether the next pass goes on from there, or starts over.
        """
        before = self._before_last_fetch
        if before is None or before["state"] is None:
            return self._snapshot(self._state_outlasts_a_pass)
        was_read = self.is_exhausted or self.taken != before["taken"]
        fetches = 2 if before["start"] is not self.start else int(was_read)
        return before | {"fetches": fetches, "has_ended": self.has_ended}

    # Resuming. Each of these changes the context, which the caller then sets.

    def go_to(self, snapshot: CursorState, is_rank_zero: bool) -> None:
        """The next iterator goes on from `snapshot`."""
        if snapshot.get("is_exhausted"):
            self.finish_pass(snapshot)
            self.is_exhausted = True
            return
        start, taken = snapshot["start"], snapshot["taken"]
        uses_state = self.has_state and snapshot["state"] is not None
        if uses_state and any(map(datasets.has_shuffle_buffer, self._datasets)):
            uses_state = taken > MOST_BATCHES_TO_REFILL_A_BUFFER
        if uses_state:
            self.loader.load_state_dict(copy.deepcopy(snapshot["state"]))
        elif start.get("reuses_workers"):
            start_workers(self.loader)
        self._restore(start.get("iterator"))
        batches = iter(self.loader)
        if not uses_state:
            if is_rank_zero:
                say_if_slow(taken, self.is_stream)
            self._restore(start.get("first_batch"))
            for _ in range(taken):
                next(batches, None)
        self.start, self.taken, self.has_ended = start, taken, snapshot["has_ended"]
        self._prepared = _Pass(self, batches)

    def finish_pass(self, snapshot: CursorState) -> None:
        """Leave the loader as the end of its last pass did."""
        self.hold_back()
        self.start, self.taken, self.has_ended = snapshot["start"], snapshot["taken"], snapshot["has_ended"]
        self._before_last_fetch, fetches = snapshot, snapshot.get("fetches", 0)
        # With no fetch to repeat, one that has batches left would go on with the pass that was cut short.
        is_usable = fetches or (sized_len(self.loader) or 0) <= self.taken
        if self.has_state and self._state_outlasts_a_pass and snapshot["state"] is not None and is_usable:
            self._restore(self.start.get("iterator"))
            self.loader.load_state_dict(copy.deepcopy(snapshot["state"]))
            batches = iter(self.loader)
            if fetches:
                next(batches, None)
                self.taken += 1
            if fetches == 2:  # It ended, and was started again.
                next(iter(self.loader), None)
                self.start = dict(self.start)
            self.may_be_at_its_end = not fetches
        elif isinstance(self.loader, DataLoader) and isinstance(self.loader, _Stateful):
            iter(self.loader)  # Otherwise a checkpoint would start it, and the next epoch get that pass.
        else:
            start_workers(self.loader)


def has_waiting_workers(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None


def start_workers(loader: Any) -> None:
    """Persistent workers draw from torch's generator as they start, which only their first pass may do."""
    if getattr(loader, "persistent_workers", False):
        iter(loader)


def generators_of(cursors: list[Cursor]) -> list[torch.Generator]:
    """The loaders' and samplers' own generators, in the order in which checkpoints store them."""
    owners = [
        *(cursor.loader for cursor in cursors),
        *(cursor.samplers[index] for index in (0, 1) for cursor in cursors),
        *(each for cursor in cursors for each in cursor.wrapped_samplers),
    ]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]
