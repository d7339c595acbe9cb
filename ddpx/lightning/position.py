"""Where Lightning's fit loop is, down to the hook, and how to enter it there again.

Lightning guesses that from its counters, and goes on from the next batch or epoch. That skips what
followed the checkpoint: other hooks, a row of metrics, a validation, a scheduler's step. So ddpx tracks the
position as the loop runs, turns Lightning's restart logic off, and itself runs what was left.
"""

import collections
import contextlib
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.loops import evaluation_loop, fit_loop, training_epoch_loop

from ddpx.lightning.internals import Loops
from ddpx.patches import Changes


class Stage(enum.StrEnum):
    """In the order of an epoch. Those from `BATCH_END` to `BETWEEN_BATCHES` recur."""

    BEFORE_EPOCH = "before an epoch"
    EPOCH_START = "on_train_epoch_start"
    BATCH_END = "on_train_batch_end"
    LOGGED = "logged"
    VALIDATING = "validating"
    VALIDATION_END = "on_validation_end"
    VALIDATED = "validated"
    BETWEEN_BATCHES = "between batches"
    EPOCH_END = "on_train_epoch_end"


_HOOKS = frozenset((Stage.EPOCH_START, Stage.BATCH_END, Stage.VALIDATION_END, Stage.EPOCH_END))
_ENDING_A_BATCH = (Stage.BATCH_END, Stage.LOGGED, Stage.VALIDATING, Stage.VALIDATION_END, Stage.VALIDATED)
# The callbacks that follow the module. Lightning's order at a batch's end would make a checkpoint miss what
# the module does there, such as updating an average, and that hook cannot be run later without its batch.
_AFTER_THE_MODULE: dict[str, Any] = {
    Stage.BATCH_END: Checkpoint,
    Stage.EPOCH_END: (EarlyStopping, Checkpoint),
}


@dataclasses.dataclass(frozen=True)
class Position:
    stage: Stage
    epoch: int
    # How many have been trained on, in this epoch and in all.
    batch: int
    total_batches: int
    is_last_batch: bool
    # The `names_of` those whose hook of this stage is still to come.
    pending: tuple[str, ...] = ()

    @property
    def has_read_all(self) -> bool:
        return self.is_last_batch or self.stage is Stage.EPOCH_END

    def saved(self) -> dict[str, Any]:
        return vars(self) | {"stage": self.stage.value}

    @classmethod
    def loaded(cls, saved: dict[str, Any]) -> "Position":
        return dataclasses.replace(cls(**saved), stage=Stage(saved["stage"]))


def names_of(trainer: Any) -> dict[str, Any]:
    """The module and the callbacks, by names that hold from run to run."""
    names, counts = {"module": trainer.lightning_module}, collections.Counter[str]()
    for callback in trainer.callbacks:
        counts[key := callback.state_key] += 1
        names[f"{key} {counts[key]}"] = callback
    return names


class Tracker:
    """Follows the loop.

    A run that `max_steps` or `should_stop` ends does things that a longer one does not: it may log a row,
    validate, and end its epoch early. None of them moves the position, and each runs in `unscheduled(stage)`.
    """

    def __init__(
        self, loops: Loops, unscheduled: Callable[[Stage], contextlib.AbstractContextManager[None]]
    ) -> None:
        self.trainer: Any = loops.trainer
        self._fit: Any = self.trainer.fit_loop
        self._epoch: Any = self._fit.epoch_loop
        self._unscheduled = unscheduled
        self._stage, self._epoch_number = Stage.BEFORE_EPOCH, self.trainer.current_epoch
        self._is_winding_down = False
        # The owners of the running hook, from the one that is being called.
        self._calling: list[Any] = []
        self._before_batch: tuple[Position, int] | None = None
        # Decides whether an owner's hook runs.
        self.is_called: Callable[[str, Any], bool] = lambda hook, owner: True
        for module in (fit_loop, training_epoch_loop, evaluation_loop):
            loops.replace(module, "call", self._calls_through(vars(module)["call"]))
        loops.wrap(self._fit, "on_advance_start", self._start_epoch)
        loops.wrap(self._epoch, "advance", self._train_batch)
        loops.wrap(self.trainer._logger_connector, "update_train_step_metrics", self._log_batch)
        loops.wrap(self._epoch.val_loop, "run", self._validate)
        loops.wrap(self._epoch, "on_advance_end", self._end_batch)
        loops.wrap(self._fit, "on_advance_end", self._end_epoch)

    @property
    def is_in_batch(self) -> bool:
        """Whether a batch has begun that has changed no weights yet. A resumed run does it again."""
        return self._before_batch is not None and self._before_batch[1] == self.trainer.global_step

    @property
    def caller(self) -> Any:
        return self._calling[0] if self._calling else None

    def position(self) -> Position:
        if self._before_batch is not None and self.is_in_batch:
            return self._before_batch[0]
        pending = () if self._is_winding_down else self._pending()
        batches = self._epoch.batch_progress
        stage = self._stage if self._before_batch is None else Stage.LOGGED
        counts = batches.current.ready, batches.total.ready
        return Position(stage, self._epoch_number, *counts, batches.is_last_batch, pending)

    def _pending(self) -> tuple[str, ...]:
        # A progress bar has nothing to finish in another process.
        later = {id(owner) for owner in self._calling[1:] if not isinstance(owner, ProgressBar)}
        return tuple(name for name, owner in names_of(self.trainer).items() if id(owner) in later)

    def last_hooks(self) -> tuple[str, ...] | None:
        """While a stop ends an epoch early, those whose `on_train_epoch_end` is still to come."""
        return self._pending() if self._is_winding_down and self._stage is Stage.BETWEEN_BATCHES else None

    def move_to(self, position: Position) -> None:
        """Set Lightning's counters as they are in a loop that is about to do what follows `position`."""
        self._stage, self._epoch_number = position.stage, position.epoch
        begun = position.epoch + (position.stage not in (Stage.BEFORE_EPOCH, Stage.EPOCH_START))
        for epochs in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            vars(epochs).update(
                ready=begun, started=begun, processed=position.epoch, completed=position.epoch
            )
        batches = self._epoch.batch_progress
        for counters, count in ((batches.total, position.total_batches), (batches.current, position.batch)):
            vars(counters).update(dict.fromkeys(vars(counters), count))
        batches.is_last_batch = position.is_last_batch
        # Or a batch that was begun would mark every later checkpoint of this epoch.
        self._epoch.val_loop.batch_progress.total.reset_on_restart()

    def counters(self) -> list[int]:
        """Lightning's counters, by which a resumed run sees whether someone has edited the checkpoint."""
        return [self.trainer.current_epoch, self._epoch.batch_progress.total.ready, self.trainer.global_step]

    def guess(self) -> Position:
        """Infer the position from Lightning's counters, for a checkpoint that has none."""
        epochs, batches = self._fit.epoch_progress.current, self._epoch.batch_progress
        validated, current = self._epoch.val_loop.batch_progress.total, batches.current
        epoch, is_last, begun = epochs.completed, batches.is_last_batch, current.ready - current.processed
        if epochs.ready > epochs.started:
            stage = Stage.BEFORE_EPOCH
        elif epochs.processed == epochs.completed and begun:
            stage, is_last = Stage.BETWEEN_BATCHES if current.processed else Stage.EPOCH_START, False
        elif epochs.processed == epochs.completed and current.completed < current.ready:
            stage = Stage.LOGGED
        elif validated.processed < validated.started:
            stage = Stage.VALIDATING
        elif epochs.started > epochs.processed:
            stage = Stage.VALIDATED if current.ready else Stage.EPOCH_START
        elif current.ready and not is_last and epochs.processed:
            # Lightning counts an epoch that a stop cut short as done.
            stage, epoch = Stage.BETWEEN_BATCHES, epochs.processed - 1
        else:
            stage, epoch = Stage.BEFORE_EPOCH, epochs.processed
        return Position(stage, epoch, current.processed, batches.total.ready - begun, is_last)

    # Hooks

    def _calls_through(self, stock: Any) -> Any:
        """In place of Lightning's `call` module: the first call for one of `_HOOKS` runs it for everyone."""

        def is_followed(trainer: Any, hook: str) -> bool:
            return hook in _HOOKS and trainer is self.trainer and not trainer.sanity_checking

        def on_callbacks(trainer: Any, hook: str, *args: Any, **options: Any) -> None:
            if not is_followed(trainer, hook):
                stock._call_callback_hooks(trainer, hook, *args, **options)
            elif not options.get("monitoring_callbacks"):
                self.run_hook(Stage(hook), *args)

        def on_module(trainer: Any, hook: str, *args: Any, **options: Any) -> Any:
            if is_followed(trainer, hook):
                return None
            return stock._call_lightning_module_hook(trainer, hook, *args, **options)

        own = {"_call_callback_hooks": on_callbacks, "_call_lightning_module_hook": on_module}
        return types.SimpleNamespace(**vars(stock) | own)

    def run_hook(self, stage: Stage, *args: Any) -> None:
        trainer, module, hook = self.trainer, self.trainer.lightning_module, stage.value
        last = _AFTER_THE_MODULE.get(stage, ())
        owners = [each for each in trainer.callbacks if not isinstance(each, last)]
        owners += [module, *(each for each in trainer.callbacks if isinstance(each, last))]
        self._before_batch = None
        if not self._is_winding_down:
            self._stage = stage
        outer = self._calling, module._current_fx_name
        module._current_fx_name = hook
        for index, owner in enumerate(owners):
            if callable(function := getattr(owner, hook)) and self.is_called(hook, owner):
                self._calling = owners[index:]
                if owner is module:
                    name, given = f"[LightningModule]{type(module).__name__}", args
                else:
                    name, given = f"[Callback]{owner.state_key}", (trainer, module, *args)
                with trainer.profiler.profile(f"{name}.{hook}"):
                    function(*given)
        self._calling, module._current_fx_name = outer

    # The loop

    def _start_epoch(self, stock: Callable[[], None]) -> None:
        self._stage, self._epoch_number = Stage.BEFORE_EPOCH, self.trainer.current_epoch
        stock()

    def _train_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        self._before_batch = self.position(), self.trainer.global_step
        try:
            stock(fetcher)
        except StopIteration:
            self._before_batch = None
            raise

    @property
    def _is_stopping(self) -> bool:
        return self.trainer.should_stop and self._fit._can_stop_early

    def _unless_stopping(self, is_due: Callable[[], bool]) -> bool:
        with Changes() as changes:
            changes.set(self.trainer, "should_stop", False)
            return is_due()

    @contextlib.contextmanager
    def _winding_down(self, stage: Stage) -> Iterator[None]:
        with self._unscheduled(stage):
            self._is_winding_down = True
            yield
            self._is_winding_down = False

    def _log_batch(self, stock: Callable[[], None]) -> None:
        if self._stage is Stage.LOGGED:  # Ahead of a checkpoint.
            return
        self._stage, logging = Stage.LOGGED, self.trainer._logger_connector
        is_extra = self._is_stopping and not self._unless_stopping(lambda: logging.should_update_logs)
        with self._winding_down(Stage.LOGGED) if is_extra else contextlib.nullcontext():
            stock()

    def _validate(self, stock: Callable[[], Any]) -> Any:
        if self.trainer.sanity_checking or self._stage is not Stage.LOGGED:
            return stock()
        fetcher = self._fit._data_fetcher
        if self._is_stopping and not self._unless_stopping(lambda: self._epoch._should_check_val_fx(fetcher)):
            self._stage = Stage.VALIDATED
            with self._winding_down(Stage.VALIDATING):
                return stock()
        self._stage = Stage.VALIDATING
        outputs = stock()
        self._stage = Stage.VALIDATED
        return outputs

    def _end_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        stock(fetcher)
        self._stage = Stage.BETWEEN_BATCHES

    @property
    def is_epoch_cut_short(self) -> bool:
        has_read_all = self._epoch._num_ready_batches_reached() or self._fit._data_fetcher.done
        return not has_read_all and self._stage is not Stage.EPOCH_END and self._epoch.done

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        if self.is_epoch_cut_short:
            with self._winding_down(Stage.EPOCH_END):
                stock()
        else:
            stock()
            self._stage, self._epoch_number = Stage.BEFORE_EPOCH, self.trainer.current_epoch


class Reentry:
    """Runs a fit loop from a position."""

    def __init__(self, tracker: Tracker, position: Position, last_hooks: tuple[str, ...] | None) -> None:
        self._tracker, self._position, self._trainer = tracker, position, tracker.trainer
        self._last_hooks = last_hooks
        self._fit, self._epoch = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop

    def turn_restarting_off(self) -> None:
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    @property
    def has_steps_left(self) -> bool:
        return not self._fit.skip

    @property
    def has_work(self) -> bool:
        """Even with no step left to take, the last one may still have to be validated."""
        trainer, position = self._trainer, self._position
        if self.has_steps_left or self._last_hooks is not None:
            return True
        can_run = trainer.limit_train_batches != 0 and self._fit.max_batches != 0
        is_over = position.stage in (Stage.BEFORE_EPOCH, Stage.EPOCH_START) or (
            position.stage is Stage.BETWEEN_BATCHES and not position.has_read_all
        )
        return can_run and not is_over and not 0 <= trainer.max_epochs <= position.epoch

    def run(self, restore: Callable[[], None], has_metrics: bool) -> None:
        """`restore` is called after `on_train_start`, which may draw or seed."""
        fit = self._fit
        fit.reset()
        fit.on_run_start()
        restore()
        if self._position.stage is not Stage.BEFORE_EPOCH:
            with Changes() as changes:
                if not has_metrics:
                    self._tolerate_missing_metrics(changes)
                self._finish_epoch()
        with contextlib.suppress(StopIteration):
            while not fit.done:
                fit.on_advance_start()
                fit.advance()
                fit.on_advance_end()
        fit.on_run_end()

    def _tolerate_missing_metrics(self, changes: Changes) -> None:
        """What was logged before the checkpoint is gone, so whatever monitors it skips this epoch."""

        def is_called(hook: str, owner: Any) -> bool:
            monitor = (
                getattr(owner, "monitor", None) if isinstance(owner, EarlyStopping | Checkpoint) else None
            )
            return hook != Stage.EPOCH_END or monitor is None or monitor in self._trainer.callback_metrics

        changes.set(self._tracker, "is_called", is_called)
        for config in self._trainer.lr_scheduler_configs:
            changes.set(config, "strict", False)

    @contextlib.contextmanager
    def _only_calling(self, names: tuple[str, ...]) -> Iterator[None]:
        pending = {id(each) for name, each in names_of(self._trainer).items() if name in names}
        with Changes() as changes:
            changes.set(self._tracker, "is_called", lambda hook, owner: id(owner) in pending)
            yield

    def _finish_epoch(self) -> None:
        fit, trainer, stage = self._fit, self._trainer, self._position.stage
        if stage is Stage.EPOCH_START:
            with self._only_calling(self._position.pending):
                fit.on_advance_start()
        if (bar := trainer.progress_bar_callback) is not None:
            bar.on_train_epoch_start(trainer, trainer.lightning_module)
        if stage is Stage.EPOCH_END:
            with self._only_calling(self._position.pending):
                fit.on_advance_end()
            return
        with Changes() as changes:
            if stage is not Stage.EPOCH_START:
                changes.set(self._epoch, "reset", lambda: None)
                changes.set(self._epoch, "on_run_start", self._finish_batch)
            fit.advance()
        with contextlib.nullcontext() if self._last_hooks is None else self._only_calling(self._last_hooks):
            fit.on_advance_end()

    def _finish_batch(self, fetcher: Any) -> None:
        epoch, trainer, stage = self._epoch, self._trainer, self._position.stage
        fetcher._start_profiler, fetcher._stop_profiler = epoch._on_before_fetch, epoch._on_after_fetch
        # Or the next batch would reset what the epoch has logged.
        trainer._logger_connector._first_loop_iter = False
        if fetcher.done and not self._position.is_last_batch:  # On more ranks, an epoch has fewer batches.
            epoch.batch_progress.is_last_batch = True
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if stage not in _ENDING_A_BATCH:
            return
        if stage is Stage.BATCH_END:
            trainer._logger_connector.update_train_step_metrics()
        elif stage is Stage.VALIDATION_END:
            self._finish_validation()
        with Changes() as changes:
            if stage not in (Stage.BATCH_END, Stage.LOGGED):
                validates = stage is Stage.VALIDATING and trainer.enable_validation
                changes.set(epoch, "_should_check_val_fx", lambda _: validates)
                self._tracker._stage = Stage.LOGGED if validates else Stage.VALIDATED
            epoch.on_advance_end(fetcher)

    def _finish_validation(self) -> None:
        trainer, loop = self._trainer, self._epoch.val_loop
        trainer.validating = True
        loop._module_mode.capture(trainer.lightning_module)
        trainer.lightning_module.eval()
        with torch.no_grad(), self._only_calling(self._position.pending):
            self._tracker.run_hook(Stage.VALIDATION_END)
            loop._on_evaluation_model_train()
        trainer.training = True
