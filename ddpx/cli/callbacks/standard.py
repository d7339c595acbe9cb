"""The callbacks of every command-line run."""

import math
import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from tqdm import tqdm

from ddpx import storage
from ddpx.checkpoint.reading import KEY
from ddpx.cli.callbacks.metrics_file import MetricsFile
from ddpx.cli.callbacks.scored import ScoredWeights
from ddpx.cli.folder.resuming import set_aside_unless_resumed
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.errors import DDPXError
from ddpx.lightning.internals import Loops, steps_logged
from ddpx.lightning.strategy import DDPXStrategy
from ddpx.log import log


class LastCheckpoint(ModelCheckpoint):
    """Keeps `last.ckpt`, written only at the points from which Lightning's own strategies resume too.

    Those are the end of an epoch, and the end of any batch but the epoch's last. When a limit ends a run
    mid-epoch, Lightning counts the epoch as over, so that save is made at the batch's end instead.
    """

    def __init__(self, folder: storage.Place, every_n_steps: int | None, scored: ScoredWeights) -> None:
        super().__init__()
        self._scored = scored
        self.dirpath = str(folder)  # Given a URL, Lightning would open a client that has no deadline.
        self._path, self._interval, self._saved_step = folder / "last.ckpt", every_n_steps, 0
        self.saves = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning's would ask the store from every rank, with no retry, and make a missing bucket."""

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        is_latest = str(storage.at(trainer.ckpt_path or "")) == str(self._path)
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                logger.resume_after(steps_logged(checkpoint), is_latest)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            set_aside_unless_resumed(self._path, trainer.ckpt_path)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        step = trainer.global_step
        due = (
            step == trainer.max_steps
            or trainer.should_stop
            or (self._interval and step % self._interval == 0)
        )
        if due and not trainer.is_last_batch and step != self._saved_step:
            if isinstance(trainer.strategy, DDPXStrategy):
                # Or a resumed run would send the trackers this row again.
                Loops(trainer).write_step_metrics()
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pass

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_last_batch or trainer.global_step != self._saved_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._saved_step, self.saves = trainer.global_step, self.saves + 1
            with self._scored.recording_saved_weights(trainer):
                trainer.save_checkpoint(str(self._path), weights_only=False)


class UploadRunFolder(Callback):
    """Copies the run's files to `run_dir` after each save, once the saved step's metrics are logged."""

    def __init__(self, folder: RunFolder, saver: LastCheckpoint) -> None:
        self._folder, self._saver = folder, saver
        self._sent: int | None = None

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.is_global_zero and self._sent != self._saver.saves:
            self._sent = self._saver.saves
            try:
                self._folder.upload(has_saved=self._sent > 0 or not trainer.ckpt_path)
            except DDPXError as error:
                log.warning(f"{error} Training goes on, and tries again after the next checkpoint.")


class LastValidation(Callback):
    """Notes which weights were last validated."""

    step: int | None = None

    def __init__(self) -> None:
        self._in_checkpoint: dict[str, Any] = {}

    @staticmethod
    def _key(trainer: Trainer) -> str:
        """A run that goes on after a stop does not get the scores of that stop's extra validation."""
        return "validated_step_at_stop" if trainer.should_stop else "validated_step"

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if isinstance(trainer.strategy, DDPXStrategy):  # No other gives a resumed run the scores.
            checkpoint.setdefault(KEY, {})[self._key(trainer)] = self.step

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if isinstance(trainer.strategy, DDPXStrategy):
            self._in_checkpoint = {
                key: each for key, each in checkpoint.get(KEY, {}).items() if type(each) is int
            }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = self._in_checkpoint.get(self._key(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step


class RunProgress(ProgressBar):
    """One bar for the whole run, where Lightning's has one for each epoch and each evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        with tqdm.external_write_mode():
            print(*args, **kwargs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = getattr(pl_module, "planned_steps", None) or trainer.estimated_stepping_batches
        self._bar = tqdm(
            total=total if 0 < total < math.inf else None,
            initial=trainer.global_step,
            desc="Training",
            unit="step",
            disable=not self._enabled,
            dynamic_ncols=True,
            # A log file keeps every redraw.
            mininterval=0.2 if sys.stderr.isatty() else 30,
            miniters=1,
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        # Reading a value waits for the device, so read only at the steps where the logger does.
        if trainer.global_step % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._show_metrics(trainer)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_metrics(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show_metrics(self, trainer: Trainer) -> None:
        # On every rank, shown or not: reading an epoch's value with `sync_dist` is a collective.
        self._bar.set_postfix({"epoch": trainer.current_epoch, **trainer.progress_bar_metrics}, refresh=False)
