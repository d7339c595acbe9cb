"""Reaches into Lightning's private parts. tests/lightning/test_internals.py fails when they move."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.apply_func import _TransferableDataType
from lightning.pytorch.callbacks import DeviceStatsMonitor, Timer
from lightning.pytorch.loops.fetchers import _DataFetcherWrapper
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection

from ddpx.collate import PaddingCollate
from ddpx.patches import Changes

ResultCollection = _ResultCollection


def steps_logged(checkpoint: dict[str, Any]) -> int:
    """The loggers' number for the first step that a run which resumes from this checkpoint takes."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    if "epoch_loop.batch_progress" not in loop:
        return 0
    batches, epochs = loop["epoch_loop.batch_progress"]["current"], loop["epoch_progress"]["current"]
    is_uncounted = bool(batches["processed"]) and epochs["started"] > epochs["processed"]
    return loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0) + is_uncounted


def map_movable_tensors(batch: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Those that Lightning moves itself, and not those in an object with a `to`, like a `PackedSequence`."""
    return apply_to_collection(
        batch, _TransferableDataType, lambda each: function(each) if type(each) is torch.Tensor else each
    )


class _FetchingToDevice(_DataFetcherWrapper):
    device: torch.device

    def __next__(self) -> Any:
        batch, *indexes = super().__next__()
        return move_data_to_device(batch, self.device), *indexes


def fetching_to(device: torch.device, batch: Any) -> Any:
    """Make a `dataloader_iter` move its batches to the device. Any other `batch` is returned as it is."""
    if not isinstance(batch, _DataFetcherWrapper) or device.type != "xla":
        return batch
    (fetching := _FetchingToDevice(batch.data_fetcher)).device = device
    return fetching


class Loops:
    """One Trainer's loops and connectors. `restore` undoes every change made through this object."""

    def __init__(self, trainer: pl.Trainer, changes: Changes | None = None) -> None:
        self.trainer = trainer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._logging = trainer._logger_connector
        self._evaluating = (self._epoch.val_loop, trainer.validate_loop, trainer.test_loop)
        self.changes = changes or Changes()

    def restore(self) -> None:
        self.changes.close()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        getattr(owner, name)  # Fails here if Lightning has renamed it.
        self.changes.set(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of the method go to `wrapper(original, *args)`."""
        self.replace(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def _before(self, owner: Any, name: str, action: Callable[[], Any]) -> None:
        def wrapper(original: Callable[..., Any], *args: Any) -> Any:
            action()
            return original(*args)

        self.wrap(owner, name, wrapper)

    def _after(self, owner: Any, name: str, action: Callable[[], Any]) -> None:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            action()

        self.wrap(owner, name, wrapper)

    # Steps

    def around_optimization(self, wrapper: Callable[..., Any]) -> None:
        """Each batch goes to `wrapper(run, arguments, batch_idx, optimizer)`.

        It trains by `run(optimizer, batch_idx, arguments)`, or under manual optimization, where `optimizer`
        is None, by `run(arguments)`.
        """

        def automatic(run: Any, optimizer: Any, batch_idx: int, arguments: dict[str, Any]) -> Any:
            return wrapper(run, arguments, batch_idx, optimizer)

        def manual(run: Any, arguments: dict[str, Any]) -> Any:
            return wrapper(run, arguments, self._epoch.batch_idx, None)

        self.wrap(self._epoch.automatic_optimization, "run", automatic)
        self.wrap(self._epoch.manual_optimization, "run", manual)

    def around_accumulation_choice(self, wrapper: Callable[[Callable[[], bool]], bool]) -> None:
        self.wrap(self._epoch, "_should_accumulate", wrapper)

    def check_for_a_first_batch_first(self) -> None:
        """`self.log` would otherwise read which hook logged last, and each answer would need a recording."""

        def should_reset(lightnings_answer: Callable[[str], bool], hook: str) -> bool:
            return logging._first_loop_iter is not False and lightnings_answer(hook)

        self.wrap(logging := self._logging, "should_reset_tensors", should_reset)

    @property
    def is_accumulating(self) -> bool:
        return self.trainer.lightning_module.automatic_optimization and self._epoch._should_accumulate()

    @functools.cached_property
    def moves_batches_itself(self) -> bool:
        """Whether Lightning's own `transfer_batch_to_device` does, and so would move every tensor."""
        owner = self.trainer._data_connector._datahook_selector.get_instance("transfer_batch_to_device")  # type: ignore[union-attr]
        return not is_overridden("transfer_batch_to_device", owner)

    @property
    def epoch_counters(self) -> list[tuple[dict[str, Any], str]]:
        """Where `current_epoch` is kept."""
        return [(vars(self._fit.epoch_progress.current), name) for name in ("processed", "completed")]

    @property
    def update_counters(self) -> list[tuple[dict[str, Any], str]]:
        """Where Lightning counts the calls of `optimizer.step` and of `zero_grad`."""
        progress = self._epoch.automatic_optimization.optim_progress.optimizer
        counts = [vars(each) for of in (progress.step, progress.zero_grad) for each in (of.total, of.current)]
        return [(each, name) for each in counts for name in each]

    @property
    def batches_trained(self) -> int:
        return self._epoch.total_batch_idx

    @property
    def evaluation_batch_idx(self) -> int:
        return self.trainer._active_loop.batch_progress.current.ready - 1  # type: ignore[union-attr]

    def evaluation_batch_counts(self) -> list[float]:
        return list(self.trainer._active_loop.max_batches)  # type: ignore[union-attr,arg-type]

    def batch_sizes(self) -> set[int | None]:
        """The batch sizes of the running loop's loaders."""
        combined = self.trainer._active_loop._combined_loader  # type: ignore[union-attr]
        return {getattr(loader, "batch_size", None) for loader in getattr(combined, "flattened", ())}

    def padded_lengths(self) -> set[int]:
        """The lengths to which a `PaddingCollate` pads the running loop's batches."""
        combined = self.trainer._active_loop._combined_loader  # type: ignore[union-attr]
        collates = (getattr(loader, "collate_fn", None) for loader in getattr(combined, "flattened", ()))
        return {size for each in collates if isinstance(each, PaddingCollate) for size in each.sizes}

    def evaluate_without_inference_mode(self) -> None:
        for loop in (*self._evaluating, self.trainer.predict_loop):
            self.replace(loop, "inference_mode", False)

    def around_fetch(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before(self._epoch, "_on_before_fetch", before)
        self._before(self._epoch, "_on_after_fetch", after)

    def around_sampler_choice(self, wrapper: Callable[..., Any]) -> None:
        self.wrap(self.trainer._data_connector, "_resolve_sampler", wrapper)

    def around_evaluation_batch(self, wrapper: Callable[..., None]) -> None:
        """Call `wrapper(run, batch, index, number, loader)`. `run(batch, index)` runs the step and hooks."""

        def step(loop: Any, stock: Any, batch: Any, index: int, number: int, iterator: Any) -> None:
            loader = loop._combined_loader.flattened[number] if loop._is_sequential and not iterator else None
            wrapper(lambda *given: stock(*given, number, iterator), batch, index, number, loader)

        for loop in self._evaluating:
            self.wrap(loop, "_evaluation_step", functools.partial(step, loop))

    def enter_for_each_batch(self, context: Callable[[int], contextlib.AbstractContextManager[Any]]) -> None:
        """Run each evaluation or prediction batch inside `context(the number of its loader)`."""

        def step(stock: Any, batch: Any, index: int, number: int, iterator: Any) -> None:
            with context(number if iterator is None else 0):  # An iterator may take from any loader.
                stock(batch, index, number, iterator)

        for loop in self._evaluating:
            self.wrap(loop, "_evaluation_step", step)
        self.wrap(self.trainer.predict_loop, "_predict_step", step)

    def before_evaluation_loader_end(self, action: Callable[[], None]) -> None:
        for loop in self._evaluating:
            self._before(loop, "_store_dataloader_outputs", action)

    def around_evaluation(self, wrapper: Callable[..., Any], after_batches: Callable[[], None]) -> None:
        """An evaluation or prediction goes to `wrapper(run)`. `after_batches` precedes its last hooks."""
        for loop in (*self._evaluating, self.trainer.predict_loop):
            self._before(loop, "on_run_end", after_batches)
            self.wrap(loop, "run", wrapper)

    # Logging

    @property
    def training_results(self) -> Any:
        return self._epoch._results

    @property
    def active_results(self) -> Any:
        return self.trainer._results

    @property
    def will_write_step_metrics(self) -> bool:
        return self._logging.should_update_logs and not self.is_accumulating

    def heed_monitors_without_cpu_stats(self) -> None:
        """Silence `DeviceStatsMonitor(cpu_stats=False)` on a CPU, which it takes for an XLA device."""
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, DeviceStatsMonitor) and callback._cpu_stats is False:
                self.replace(callback, "_get_and_log_device_stats", lambda *_: None)

    def use_results(self, make: Callable[[bool], _ResultCollection]) -> None:
        for loop in (self._epoch, *self._evaluating):
            self.replace(loop, "_results", make(loop is self._epoch))

    def publish_training_metrics_lazily(self) -> None:
        """Lightning reads the logged values after each batch. Its properties do so anyway when asked."""
        logging, is_behind = self._logging, False

        def on_batch_end(original: Callable[[], None]) -> None:
            nonlocal is_behind
            if self.trainer.training:
                is_behind, self.training_results.batch = True, None
            else:
                original()

        def catch_up() -> None:
            nonlocal is_behind
            if is_behind:
                is_behind, metrics = False, self.training_results.metrics(on_step=True)
                logging._progress_bar_metrics.update(metrics["pbar"])
                logging._callback_metrics.update(metrics["callback"])
                logging._logged_metrics.update(metrics["log"])

        self.wrap(logging, "on_batch_end", on_batch_end)
        self._before(logging, "epoch_end_reached", catch_up)
        self.before_validation(catch_up)
        self.catch_up_on_metrics = catch_up
        if not self.trainer.loggers:
            self.replace(logging, "update_train_step_metrics", lambda: None)

    @staticmethod
    def set_latest_value(
        results: _ResultCollection, fx: str, name: str, is_numbered: bool, value: Any
    ) -> None:
        """Set what a logged torchmetrics metric shows for the last batch."""
        suffix = f".{results.dataloader_idx}" if is_numbered and results.dataloader_idx is not None else ""
        results[f"{fx}.{name}{suffix}"]._forward_cache = value

    # Stopping and resuming

    def on_sigterm(self, handler: Callable[[], None]) -> None:
        """Lightning would broadcast a flag from rank 0, and read it, before every batch."""
        self.replace(self._epoch, "_broadcast_sigterm_tensor", lambda: None)
        self.replace(self.trainer._signal_connector, "_sigterm_notifier_fn", lambda *_: handler())

    def stop_evaluating_on_sigterm(self) -> None:
        """As Lightning does, but without the collective that it starts inside the signal handler."""
        self.on_sigterm(functools.partial(setattr, self.trainer._signal_connector, "received_sigterm", True))

    def on_requeue_signal(self, handler: Callable[[], None]) -> Callable[[bool], None]:
        """Return Lightning's own answer, which saves if told to, and has SLURM requeue the job."""
        connector = self.trainer._signal_connector
        stock = connector._slurm_sigusr_handler_fn

        def requeue(should_save: bool) -> None:
            with Changes() as changes:
                if not should_save:
                    changes.set(self.trainer, "save_checkpoint", lambda path: None)
                stock(self.trainer.strategy.cluster_environment.requeue_signal, None)  # type: ignore[attr-defined,arg-type]

        self.replace(connector, "_slurm_sigusr_handler_fn", lambda *_: handler())
        return requeue

    def after_batch(self, action: Callable[[], None]) -> None:
        """Call `action` where ModelCheckpoint saves, which is a state that Lightning can resume."""
        self._after(self._logging, "on_batch_end", lambda: action() if self.trainer.training else None)

    def after_epoch(self, action: Callable[[], None]) -> None:
        self._after(self._fit, "on_advance_end", action)

    def before_epoch(self, action: Callable[[], None]) -> None:
        self._before(self._fit, "on_advance_start", action)

    def before_validation(self, action: Callable[[], None]) -> None:
        self._before(self._epoch.val_loop, "run", action)

    def before_batch(self, action: Callable[[], None]) -> None:
        """Call `action` before each training batch is fetched."""
        self._before(self._epoch, "advance", action)

    def before_epoch_end(self, action: Callable[[], None]) -> None:
        self._before(self._fit, "on_advance_end", action)

    def around_fit_loop(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        self.wrap(self._fit, "run", wrapper)

    def check_time_between_updates(self) -> None:
        """Check `max_time` only after an update, so that no accumulated gradients are thrown away."""

        def check(stock: Callable[[pl.Trainer], None], trainer: pl.Trainer) -> None:
            if not self.is_accumulating:
                stock(trainer)

        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Timer):
                self.wrap(callback, "_check_time_remaining", check)

    def write_step_metrics(self) -> None:
        """Write a training batch's metrics right after its hooks, sooner than Lightning would."""
        if self.trainer.training and self._logging._first_loop_iter is not None:
            self._logging.update_train_step_metrics()

    def callback_metrics(self) -> dict[str, Any]:
        """Unlike the Trainer's property, this computes no epoch's value, which could be a collective."""
        self.catch_up_on_metrics()
        return {name: each for name, each in self._logging._callback_metrics.items() if torch.is_tensor(each)}

    def restore_callback_metrics(self, metrics: dict[str, Any]) -> None:
        self._logging._callback_metrics.update(metrics)

    def metrics_logged_in_validation(self) -> set[str]:
        """The names, in the module, of the torchmetrics metrics that the end of a validation resets."""
        items = self._epoch.val_loop._results.values()
        return {item.meta.metric_attribute for item in items if not item.is_tensor}

    def saver_state(self, saver: Any, is_saving: bool) -> dict[str, Any]:
        """The attributes by which a `ModelCheckpoint` decides when to save, and which it does not keep."""
        step = self.trainer.global_step if is_saving else saver._last_global_step_saved
        is_deferring = not is_saving and getattr(saver, "_defer_save_until_validation", False)
        return {"_last_global_step_saved": step, "_defer_save_until_validation": is_deferring}

    def loader_states(self) -> dict[str, Any]:
        """The loaders' states that Lightning has loaded from a checkpoint."""
        return {"states": self._fit._combined_loader_states_to_load}

    def skip_sanity_check(self) -> None:
        self._epoch.val_loop.restarting = True

    def after_loading(self, action: Callable[[], None]) -> None:
        """Call `action` once the Trainer has read its checkpoint, or knows that it has none."""
        self._after(self.trainer._checkpoint_connector, "resume_start", action)

    def after_restoring_counters(self, action: Callable[[], None]) -> None:
        self._after(self.trainer._checkpoint_connector, "restore_loops", action)

    def around_restoring_after_tuning(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        def restore(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            wrapper(functools.partial(stock, *args, **kwargs))

        self.wrap(self.trainer._checkpoint_connector, "restore", restore)

    def around_checkpoint_choice(self, choose: Callable[[Any], Any]) -> None:
        """The Trainer loads `choose(path)` where it would have loaded `path`, which may be None."""
        connector = self.trainer._checkpoint_connector
        self.wrap(
            connector, "resume_start", lambda start, path=None, **options: start(choose(path), **options)
        )
