"""Start a Trainer's training loaders where a checkpoint left them, and only once: a stream may not rewind.

With `internals.py` and `connectors.py`, this is all that reaches into Lightning's private parts.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.types import _Stateful
from torch.utils.data import DataLoader, IterableDataset

from ddpx.lightning.internals import Loops

States = list[dict[str, Any]]


class _StandIn:
    """Has a loader's length, and yields what `iterate(loader)` does."""

    def __init__(self, loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> None:
        self._loader, self._iterate = loader, iterate

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._loader)


def _next_epoch_of(loader: Any) -> Iterator[Any]:
    """Given the state at an epoch's end, some loaders first finish that epoch, which has nothing left."""
    is_empty = True
    for batch in loader:
        is_empty = False
        yield batch
    if is_empty:
        yield from loader


def _spans_epochs(loader: Any, batches: float) -> bool:
    """Whether this loader's state after an epoch of `batches` may be a place in a stream."""
    if isinstance(loader, DataLoader):
        return isinstance(loader.dataset, IterableDataset) and isinstance(loader.dataset, _Stateful)
    # One with a length, and batches left, would go on with the epoch that was cut short.
    return (sized_len(loader) or 0) <= batches


class TrainingLoaders:
    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._fit: Any = loops.trainer.fit_loop
        self._before_prefetch: States | None = None

    @property
    def _all(self) -> list[Any]:
        return self._fit._combined_loader.flattened if self._fit._combined_loader is not None else []

    @property
    def _samplers(self) -> list[Any]:
        owners = [*self._all, *(getattr(loader, "batch_sampler", None) for loader in self._all)]
        return [getattr(owner, "sampler", None) for owner in owners]

    @property
    def can_resume(self) -> bool:
        """Lightning's wrapper around a sampler hides that sampler's state from a stateful loader."""
        is_wrapped = any(isinstance(sampler, DistributedSamplerWrapper) for sampler in self._samplers)
        return not is_wrapped and all(isinstance(loader, _Stateful) for loader in self._all)

    @property
    def has_a_stream(self) -> bool:
        return any(
            isinstance(getattr(loader, "dataset", loader), IterableDataset | Iterator) for loader in self._all
        )

    def generators(self) -> list[torch.Generator]:
        """The generators that the loaders and their samplers have of their own."""
        wrappers: list[Any] = [each for each in self._samplers if isinstance(each, DistributedSamplerWrapper)]
        owners = [*self._all, *self._samplers, *(wrapper.dataset._sampler for wrapper in wrappers)]
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def note_states_before_prefetch(self) -> None:
        """Lightning reads a loader that has no length one batch ahead, to know which is the last."""
        if self._fit._data_fetcher.length is None and self.can_resume:
            self._before_prefetch = copy.deepcopy(self._fit._combined_loader._state_dicts())

    def states_after_trained_batches(self, present: States) -> States:
        is_ahead = getattr(self._fit._data_fetcher, "batches", None)
        return self._before_prefetch if is_ahead and self._before_prefetch is not None else present

    def hold_back_while(self, is_resuming: Callable[[], bool]) -> None:
        """Lightning starts the loaders as it sets them up, which is before their place is known."""
        real: list[Any] = []

        def before_start(load_states: Callable[[], None]) -> None:
            load_states()
            if is_resuming():
                real[:] = self._all
                self._fit._combined_loader.flattened = [_StandIn(each, lambda _: iter(())) for each in real]

        def setup_data(stock: Callable[[], None]) -> None:
            try:
                stock()
            finally:
                if real:
                    self._fit._combined_loader.flattened = real.copy()
                    real.clear()

        self._loops.wrap(self._fit, "_load_combined_loader_states", before_start)
        self._loops.wrap(self._fit, "setup_data", setup_data)

    def restore_streams(self, states: States) -> list[Any]:
        """Give back the states that outlast an epoch, and return the loaders that took one."""
        stateful = [loader for loader in self._all if isinstance(loader, _Stateful)]
        pairs = zip(stateful, states, strict=True) if len(stateful) == len(states) else ()
        restored = []
        for loader, state in pairs:
            if _spans_epochs(loader, self._loops.trainer.num_training_batches):
                loader.load_state_dict(state)
                restored.append(loader)
        return restored

    def start_epoch(self, states: States) -> None:
        """`states` are those at the end of the epoch before."""
        combined, real, streams = self._fit._combined_loader, self._all, self.restore_streams(states)
        combined.flattened = [
            _StandIn(each, _next_epoch_of) if any(each is stream for stream in streams) else each
            for each in real
        ]
        try:
            iter(self._fit._data_fetcher)
        finally:
            combined.flattened = real

    def continue_epoch(self, states: States, skip: int) -> None:
        """Make a new iterator from `states`, and pass over its first `skip` batches."""
        fetcher = self._fit._data_fetcher
        self._fit._combined_loader._load_state_dicts(states)
        iter(fetcher)
        for _ in range(skip):
            next(fetcher, None)
        fetcher.fetched += self._loops.batches_done_in_epoch - skip
