"""Follow a Trainer's loaders through a `fit`, and bring those of a resumed one to the same batch.

Lightning saves rank 0's loaders alone, and restarts them before their samplers know the epoch.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops.fetchers import _DataFetcher

from ddpx.backend import Backend
from ddpx.libraries import datasets
from ddpx.lightning import cursors, random_state
from ddpx.lightning.cursors import Context, Cursor, CursorState
from ddpx.lightning.internals import Loops
from ddpx.lightning.loader_state import LoaderState
from ddpx.lightning.position import Position, Stage
from ddpx.patches import Changes


class _Moment(NamedTuple):
    snapshots: list[CursorState]
    context: Context


def for_another_rank(saved: Any) -> Any:
    """A saved state without its random generators, which would make every rank draw the same."""
    if isinstance(saved, dict) and {"torch", "numpy", "python"} <= saved.keys():
        return {"epochs": saved.get("epochs", [])}
    if isinstance(saved, dict):
        return {key: value if key == "state" else for_another_rank(value) for key, value in saved.items()}
    return list(map(for_another_rank, saved)) if isinstance(saved, list) else saved


class Loaders:
    def __init__(self, loops: Loops, backend: Backend) -> None:
        self._loops, self._backend = loops, backend
        self._trainer: Any = loops.trainer
        self._fit: Any = loops.trainer.fit_loop
        self._validation = self._fit.epoch_loop.val_loop
        # Lightning starts the loaders as it sets them up, which is before their position is known.
        self.are_held_back = False
        self._cursors: list[Cursor] = []
        self._generators: list[Any] = []
        self._epoch_owners: list[Any] = []
        self._own_state = LoaderState([])
        # In which epoch and context `train_dataloader()` and `val_dataloader()` were last called.
        self._requests: dict[str, dict[str, Any]] = {}
        self._pending_request: dict[str, Any] = {}
        self._first_start: Context | None = None
        self._before_epoch: _Moment | None = None
        # Before the latest two batches were fetched.
        self._before_batch: _Moment | None = None
        self._before_previous_batch: _Moment | None = None
        self._reading = Changes()
        loops.wrap(self._fit, "setup_data", self._set_up_training)
        loops.wrap(self._fit, "_load_combined_loader_states", self._before_first_start)
        loops.wrap(self._fit.epoch_loop, "on_run_start", self._start_epoch)
        loops.wrap(self._validation, "setup_data", self._set_up_validation)
        loops.before_epoch(lambda: setattr(self, "_before_epoch", None))
        loops.before_batch(self._before_fetch)

    def context(self, with_orders: bool = True) -> Context:
        """Samplers' orders are too large to copy at each batch."""
        return random_state.capture(self._backend) | {
            "loaders": [each.get_state() for each in self._generators],
            "epochs": list(map(cursors.epoch_of, self._epoch_owners)),
            "own": self._own_state.saved(with_orders),
        }

    def restore_context(self, context: Context | None) -> None:
        context = context or {}
        if "torch" in context:
            random_state.restore(self._backend, context)
        for generator, state in zip(self._generators, context.get("loaders", []), strict=False):
            generator.set_state(state)
        for owner, epoch in zip(self._epoch_owners, context.get("epochs", []), strict=False):
            if epoch is not None and epoch != cursors.epoch_of(owner):
                owner.set_epoch(epoch)
        if "own" in context:
            self._own_state.restore(context["own"])

    # Following

    @contextlib.contextmanager
    def _through_cursors(self) -> Iterator[None]:
        """Iterators that are made in this block read through the cursors. Outside it, code sees loaders."""
        combined = self._fit._combined_loader
        loaders = combined.flattened
        if list(map(id, loaders)) != [id(cursor.loader) for cursor in self._cursors]:
            self._cursors = [Cursor(loader, self.context, self.restore_context) for loader in loaders]
            self._generators = cursors.generators_of(self._cursors)
            self._epoch_owners = [owner for cursor in self._cursors for owner in cursor.epoch_owners]
            self._own_state = LoaderState(self._cursors)
        combined.flattened = list(self._cursors)
        try:
            yield
        finally:
            combined.flattened = loaders

    def _request(self) -> dict[str, Any]:
        return {"epoch": self._trainer.current_epoch, "context": random_state.capture(self._backend)}

    def _set_up_training(self, stock: Callable[[], None]) -> None:
        self._pending_request = self._request()
        with self._reading:
            stock()

    def _before_first_start(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._requests["training"] = self._pending_request
        self._reading.enter_context(self._through_cursors())
        self._first_start = self.context()
        for cursor in self._cursors:
            if self.are_held_back:
                cursor.hold_back()
            else:
                cursor.begin_epoch()

    def _set_up_validation(self, stock: Callable[[], None]) -> None:
        request, before = self._request(), self._validation._max_batches
        stock()
        if self._validation._max_batches is not before:
            self._requests["validation"] = request

    def _start_epoch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        with self._through_cursors():
            self._before_epoch = _Moment(self._last_snapshots(self._trainer.current_epoch), self.context())
            for cursor in self._cursors:
                cursor.begin_epoch()
            stock(fetcher)

    def _last_snapshots(self, epochs_read: int) -> list[CursorState]:
        return [cursor.last_snapshot() for cursor in self._cursors] if epochs_read else []

    @property
    def _reads_ahead(self) -> bool:
        """Lightning reads a loader that has no length one batch ahead, to know which is the last."""
        fetcher = self._fit._data_fetcher
        return fetcher.length is None and hasattr(fetcher, "batches")

    def _before_fetch(self) -> None:
        fetcher = self._fit._data_fetcher
        with_state = self._reads_ahead or fetcher.fetched + 1 == fetcher.length
        snapshots = [cursor.before_fetch(with_state) for cursor in self._cursors]
        moment = _Moment(snapshots, self.context(with_orders=False))
        self._before_previous_batch, self._before_batch = self._before_batch, moment

    # Saving

    def state(self, position: Position, is_in_batch: bool) -> dict[str, Any]:
        """The loaders and the context at `position`. A batch that has begun is not part of that."""
        saved: dict[str, Any] = {"requests": dict(self._requests)}
        context = self._before_batch.context if is_in_batch and self._before_batch else self.context()
        if position.stage in (Stage.BEFORE_EPOCH, Stage.EPOCH_START):
            before = self._before_epoch if position.stage is Stage.EPOCH_START else None
            snapshots, context = before or (self._last_snapshots(position.epoch), context)
            saved["first_start"] = None if position.epoch else self._first_start
        elif position.has_read_all:
            snapshots = self._last_snapshots(position.epoch + 1)
        elif self._reads_ahead:
            moment = self._before_previous_batch if is_in_batch else self._before_batch
            assert moment is not None
            snapshots, saved["read_ahead"] = moment
        elif is_in_batch and self._before_batch:
            snapshots = self._before_batch.snapshots
        else:
            snapshots = [cursor.snapshot() for cursor in self._cursors]
        return {"data": saved | {"places": snapshots}, "random": context}

    def validation_state(self) -> dict[str, Any]:
        loop = self._validation
        return {
            "loaded_in_epoch": loop._last_val_dl_reload_epoch,
            "batches_seen": dict(loop._seen_batches_per_dataloader),
            "has_workers": any(map(cursors.has_waiting_workers, self._validation_loaders)),
        }

    @property
    def _validation_loaders(self) -> list[Any]:
        return getattr(self._validation._combined_loader, "flattened", [])

    # Resuming

    @contextlib.contextmanager
    def _as_when(self, request: dict[str, Any]) -> Iterator[None]:
        with Changes() as changes:
            changes.set(self._fit.epoch_progress.current, "completed", request["epoch"])
            self.restore_context(request["context"])
            yield

    def set_up_again(self, saved: dict[str, Any], validation: dict[str, Any] | None) -> None:
        """Ask for the loaders in the epoch, and with the random state, in which the first run did."""
        fit, requests = self._fit, saved.get("requests", {})
        fit._combined_loader_states_to_load = []
        # `estimated_stepping_batches` has asked already, as in epoch 0.
        if (request := requests.get("training")) and self._trainer.reload_dataloaders_every_n_epochs:
            fit._combined_loader = None if request["epoch"] else fit._combined_loader
        with self._as_when(request) if request else contextlib.nullcontext():
            fit.setup_data()
        self.are_held_back = False
        if validation and (request := requests.get("validation")) and self._trainer.enable_validation:
            self._trainer.validating = True
            with self._as_when(request):
                self._validation.setup_data()
            self._trainer.training = True
            self._validation._last_val_dl_reload_epoch = validation["loaded_in_epoch"]
            self._validation._seen_batches_per_dataloader.update(validation["batches_seen"])
            for loader in self._validation_loaders if validation["has_workers"] else ():
                cursors.start_workers(loader)

    def start_afresh(self, context: Context | None = None) -> None:
        self.are_held_back = False
        if self._fit._combined_loader is not None:
            self.restore_context(context)
            self._first_start = self.context()
            with self._through_cursors():
                iter(self._fit._data_fetcher)

    def go_to(self, position: Position, saved: dict[str, Any], context: Context | None) -> None:
        """Without `places`, `saved` has Lightning's `states`, and perhaps the `epoch_start` context."""
        self._loops.changes.enter_context(datasets.states_serve_once.applied())
        has_begun = position.stage not in (Stage.BEFORE_EPOCH, Stage.EPOCH_START)
        for cursor in self._cursors:
            _set_sampler_epoch(cursor.loader, position.epoch)
        snapshots = saved.get("places", [])
        if len(snapshots) != len(self._cursors):
            snapshots = self._snapshots_by_number(position, saved)
        if not has_begun and not position.epoch:
            self.start_afresh(saved.get("first_start") or context)
            context = context if saved.get("first_start") else None
        elif not has_begun or position.has_read_all:
            for cursor, snapshot in zip(self._cursors, snapshots, strict=True):
                cursor.finish_pass(snapshot)
            self._make_iterator(position.batch).done = True
        else:
            if "places" in saved or all(snapshot["state"] is not None for snapshot in snapshots):
                for cursor, snapshot in zip(self._cursors, snapshots, strict=True):
                    cursor.go_to(snapshot, self._trainer.is_global_zero)
                self._make_iterator(position.batch)
            else:
                self._read_again(position.batch, saved.get("epoch_start"))
            self._read_ahead(saved.get("read_ahead"))
        self.restore_context(context)

    def _snapshots_by_number(self, position: Position, saved: dict[str, Any]) -> list[CursorState]:
        stateful = [cursor for cursor in self._cursors if isinstance(cursor.loader, _Stateful)]
        given = saved.get("states", [])
        states = dict(zip(stateful, given, strict=True)) if len(given) == len(stateful) else {}
        snapshot = {
            "start": {"iterator": saved.get("epoch_start")},
            "taken": position.batch,
            "has_ended": False,
        }
        return [snapshot | {"state": states.get(each) if each.has_state else None} for each in self._cursors]

    def _make_iterator(self, fetched: int) -> Any:
        fetcher = self._fit._data_fetcher
        with self._through_cursors(), Changes() as changes:
            changes.set(fetcher, "prefetch_batches", 0)
            iter(fetcher)
        combination = self._fit._combined_loader._iterator
        combination._idx = fetcher.fetched = fetched
        if hasattr(combination, "_consumed"):
            combination._consumed = [cursor.has_ended for cursor in self._cursors]
        fetcher.done = fetcher.length is not None and fetched >= fetcher.length
        return fetcher

    def _read_again(self, batches: int, context: Context | None) -> None:
        if self._trainer.is_global_zero:
            cursors.say_if_slow(batches, any(cursor.is_stream for cursor in self._cursors))
        self.restore_context(context)
        fetcher = self._make_iterator(0)
        with contextlib.suppress(StopIteration):
            while fetcher.fetched < batches and not fetcher.done:
                _DataFetcher.__next__(fetcher)

    def _read_ahead(self, context: Context | None) -> None:
        self.restore_context(context)
        if self._reads_ahead:
            self._before_fetch()
            with contextlib.suppress(StopIteration):
                self._fit._data_fetcher.batches.append(_DataFetcher.__next__(self._fit._data_fetcher))
