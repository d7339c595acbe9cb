"""On SIGTERM or SLURM's requeue signal to any one rank, stop all ranks at the same step and save."""

import itertools
import math
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ddpx import storage
from ddpx.collectives.group import Group
from ddpx.collectives.job import Job
from ddpx.host import watchdog, workers
from ddpx.lightning.checkpoints import AtomicCheckpointIO
from ddpx.lightning.internals import Loops
from ddpx.log import log

# A validation that ends this soon is worth the wait: a resumed run would do it all again.
SECONDS_TO_FINISH_VALIDATING = 5.0


def _identity(path: Any) -> str:
    """The path with its folder resolved. A link stays itself, since replacing it spares its target."""
    if "://" in str(path):
        return str(path)
    folder, name = os.path.split(os.path.expanduser(path))
    return os.path.join(os.path.realpath(folder), name)


def _with_time_to_save(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with watchdog.saving():
        save(*args, **kwargs)


class Preemption:
    """A signal's handler only takes note. It may run in the middle of a step, or of a collective."""

    def __init__(self, loops: Loops, job: Job, group: Group) -> None:
        self._loops, self._trainer, self._job, self._group = loops, loops.trainer, job, group
        self._signalled_at, self._must_requeue = math.inf, False
        self._saved: set[str] = set()
        self._is_fitting = self._trainer.state.fn == "fit"
        strategy: Any = self._trainer.strategy
        requeue_signal = getattr(strategy.cluster_environment, "requeue_signal", None)
        signals = [signal.SIGTERM, requeue_signal] if requeue_signal else [signal.SIGTERM]
        loops.changes.enter_context(workers.sheltered.applied(signals))
        self._requeue = loops.on_requeue_signal(self._note_requeue_signal)
        if self._is_fitting:
            loops.on_sigterm(self._note_signal)
            loops.after_batch(self._after_batch)
            loops.after_epoch(self._after_epoch)
        else:
            loops.stop_evaluating_on_sigterm()
        loops.changes.enter_context(watchdog.watching())
        loops.changes.enter_context(watchdog.ending_on_sigterm())
        loops.wrap(self._trainer, "save_checkpoint", _with_time_to_save)

    def before_shared_validation_batch(self) -> None:
        """Call before each batch that all ranks are known to have."""
        if self._is_fitting and not self._trainer.sanity_checking:
            self._stop_if_agreed(SECONDS_TO_FINISH_VALIDATING)

    def note_saved(self, path: Any) -> None:
        self._saved.add(_identity(path))

    def _note_signal(self) -> None:
        self._signalled_at = min(self._signalled_at, time.monotonic())

    def _note_requeue_signal(self) -> None:
        if self._is_fitting:
            self._must_requeue = True
            self._note_signal()
        else:
            self._requeue(False)  # An evaluation has nothing to save.

    @property
    def _has_finished(self) -> bool:
        trainer = self._trainer
        return trainer.global_step == trainer.max_steps or trainer.current_epoch == trainer.max_epochs

    def _after_batch(self) -> None:
        # Gradients would swell the checkpoint, and an epoch's last hooks may need lists that it lacks.
        if not (self._loops.is_accumulating or self._trainer.is_last_batch or self._has_finished):
            self._stop_if_agreed()

    def _after_epoch(self) -> None:
        if not self._has_finished:
            self._stop_if_agreed()

    def _stop_if_agreed(self, patience: float = 0) -> None:
        wants_to = time.monotonic() - self._signalled_at >= patience
        if self._job.stop.should_stop(wants_to, self._job.timeout) if self._group.size > 1 else wants_to:
            with watchdog.saving():
                self._save_and_exit()

    def _last_checkpoint(self) -> str:
        """`last.ckpt`. If another run has that name, then `last-v1.ckpt` and so on, as in Lightning."""
        trainer = self._trainer
        savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
        saver = next((each for each in savers if each.dirpath), None)
        keeps_last = saver is not None and saver.save_last
        own = [trainer.ckpt_path, *(each.last_model_path for each in savers if each.save_last)]
        path = ""
        if trainer.is_global_zero:
            io, replaceable = trainer.strategy.checkpoint_io, self._saved | {_identity(p) for p in own if p}
            locate = io.locate if isinstance(io, AtomicCheckpointIO) else storage.at
            if (namer := saver) is None:
                (namer := ModelCheckpoint()).dirpath = trainer.default_root_dir
            numbers: Any = {"epoch": trainer.current_epoch, "step": trainer.global_step}
            for version in itertools.count(namer.STARTING_VERSION - 1):
                suffix = version if version >= namer.STARTING_VERSION else None
                path = namer.format_checkpoint_name(numbers, namer.CHECKPOINT_NAME_LAST, ver=suffix)
                is_told_to = keeps_last and not namer._enable_version_counter
                if is_told_to or _identity(path) in replaceable or not locate(path).exists():
                    break
        path = self._group.broadcast_object(path)
        if saver is not None and keeps_last:  # So that the resumed run goes on replacing this file.
            saver.last_model_path = path
        return path

    def _save_and_exit(self) -> None:
        trainer = self._trainer
        self._loops.write_step_metrics()
        if isinstance(io := trainer.strategy.checkpoint_io, AtomicCheckpointIO):
            io.teardown()  # So that these saves are not left to the background.
        trainer.save_checkpoint(path := self._last_checkpoint())
        if must_requeue := any(self._group.gather_objects(self._must_requeue, "stopping on a signal")):
            self._requeue(True)
        # No rank may exit sooner: a launcher would end the one that writes.
        self._group.barrier("stopping on a signal")
        if trainer.is_global_zero:
            cause = "SLURM's requeue signal" if must_requeue else "SIGTERM"
            log.info(f"Stopped on {cause} at step {trainer.global_step}, and saved {path}.")
        raise SIGTERMException(128 + signal.SIGTERM)
