"""On SIGTERM to any one rank, stop all ranks at the same step and save."""

import os
import signal

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ddpx.collectives.group import Group
from ddpx.collectives.job import Job
from ddpx.lightning.checkpoints import AtomicCheckpointIO
from ddpx.lightning.internals import Loops
from ddpx.step.explain import log


def stop_on_sigterm(loops: Loops, job: Job, group: Group) -> None:
    trainer, was_signalled = loops.trainer, False

    def on_signal() -> None:
        nonlocal was_signalled
        was_signalled = True

    def should_stop() -> bool:
        if trainer.global_step == trainer.max_steps or trainer.current_epoch == trainer.max_epochs:
            return False
        return job.stop.should_stop(was_signalled, job.timeout) if group.size > 1 else was_signalled

    def after_batch() -> None:
        # Gradients are not saved, and an epoch's last batch is followed by work that a resume would skip.
        if not loops.is_accumulating and not trainer.is_last_batch and should_stop():
            loops.write_step_metrics()
            save_and_exit()

    def after_epoch() -> None:
        if should_stop():
            save_and_exit()

    def save_and_exit() -> None:
        folders = [
            saver.dirpath for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint)
        ]
        path = os.path.join(next(filter(None, folders), trainer.default_root_dir), "last.ckpt")
        trainer.save_checkpoint(path)
        if isinstance(io := trainer.strategy.checkpoint_io, AtomicCheckpointIO):
            io.wait()
        # No rank may exit sooner: a launcher would end the one that writes.
        group.barrier("stopping on SIGTERM")
        if trainer.is_global_zero:
            log.info(f"Stopped on SIGTERM at step {trainer.global_step}, and saved {path}.")
        raise SIGTERMException(128 + signal.SIGTERM)

    loops.on_sigterm(on_signal)
    loops.after_batch(after_batch)
    loops.after_epoch(after_epoch)
