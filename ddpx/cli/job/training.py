"""What one rank of a job does: build it from the config, train, and say how it ended."""

import contextlib
import functools
import shlex
import signal
import sys
import time
import traceback

import lightning
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

import ddpx
from ddpx import weights
from ddpx.cli.callbacks.best import BestCheckpoint
from ddpx.cli.callbacks.changed_settings import ChangedSettings
from ddpx.cli.callbacks.metrics_file import MetricsFile
from ddpx.cli.callbacks.model_record import ModelRecord
from ddpx.cli.callbacks.scored import ScoredWeights
from ddpx.cli.callbacks.standard import LastCheckpoint, LastValidation, RunProgress, UploadRunFolder
from ddpx.cli.callbacks.tracking import Tracking
from ddpx.cli.config import build
from ddpx.cli.config.checks import suggestion
from ddpx.cli.config.schema import Config
from ddpx.cli.folder import resuming
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.cli.job import evaluation, quiet, starting, trainers
from ddpx.errors import DDPXError
from ddpx.host import hardware
from ddpx.lightning.internals import Loops
from ddpx.lightning.throughput import monitor_for
from ddpx.membership import identity
from ddpx.recipes.data import RecipeData
from ddpx.storage import atomic


@rank_zero_only
def _say(message: str) -> None:
    print(message, file=sys.stderr)


class _Callbacks:
    """The callbacks of a run. The job asks some of them what they saw."""

    def __init__(self, config: Config, folder: RunFolder, throughput: lightning.Callback) -> None:
        users = build.instantiate(config.callbacks, "callbacks")
        settings = ChangedSettings(config, users)
        self.validation, self.tracking = LastValidation(), Tracking(config, folder)
        self.scored = ScoredWeights(folder.checkpoints, settings.record)
        self.best = BestCheckpoint(folder.checkpoints, config.metric, self.scored)
        last = LastCheckpoint(folder.checkpoints, config.checkpoint_every_n_steps, self.scored)
        saves = getattr(config.trainer, "enable_checkpointing", None) is not False
        is_trial = getattr(config.trainer, "fast_dev_run", False)
        keeps_best = saves and config.keep_best and config.metric.name
        wanted = {
            settings: True,  # First, since others may add to the optimizers.
            last: saves,
            self.best: keeps_best and not is_trial,
            self.scored: saves and not is_trial,
            RunProgress(): config.trainer.enable_progress_bar,
            **dict.fromkeys((self.validation, self.tracking, ModelRecord(folder.path), throughput), True),
            UploadRunFolder(folder, last): folder.is_remote,
        }
        self.all = [*(each for each, is_wanted in wanted.items() if is_wanted), *users.values()]


def _export(task: lightning.LightningModule, data: object, folder: RunFolder) -> None:
    """Export to `model/`, replacing what an earlier start of the run left there."""
    saved = (folder.checkpoints / name for name in ("final.ckpt", "last.ckpt"))
    source = next((each for each in saved if each.exists()), task)
    with atomic.staging(folder.path / "model") as staged:
        weights.export(source, staged, module=task, data=data)


def train(config: Config, folder: RunFolder) -> None:
    """Fit, evaluate the final weights, and write the summary."""
    start = time.monotonic()
    replicas = int(config.trainer.devices) * int(config.trainer.num_nodes)
    _say(f"{config.strategy['name']} on {replicas} x {config.device.upper()}, in {folder.run_dir}")
    rank_zero_only(folder.download_records)()
    lightning.seed_everything(config.seed, workers=True, verbose=False)
    data = build.build_data(config)
    if isinstance(data, RecipeData):
        data.load(replicas)  # Bad data is refused before the other ranks start.
    task = build.build_task(config, data, replicas)
    resuming.allow_plain_data()
    starting.prepare(task, config.init_from, config.freeze)
    weights.store_changes(task, whole=config.whole_checkpoints)
    strategy = trainers.strategy_of(config)
    peak_flops = config.peak_flops or hardware.peak_flops(config.device)
    callbacks = _Callbacks(config, folder, monitor_for(task, strategy, peak_flops))
    loggers = [MetricsFile(folder.path), *callbacks.tracking.loggers.values()]
    trainer = trainers.trainer_of(config, folder, strategy=strategy, logger=loggers, callbacks=callbacks.all)

    loops = Loops(trainer)
    loops.around_checkpoint_choice(functools.partial(resuming.choose, config.resume, folder, trainer))
    trainer.fit(task, datamodule=data, weights_only=True)
    loops.restore()
    # Under SLURM, Lightning would evaluate the weights that it saved when the job was requeued.
    loops.around_checkpoint_choice(lambda _: None)
    report = trainer.strategy.report() if hasattr(trainer.strategy, "report") else None
    metrics = trainers.scalars(trainer)
    # Lightning does not validate when max_steps ends a run mid-epoch.
    is_validated = callbacks.validation.step == trainer.global_step and not callbacks.scored.are_new
    if not is_validated and trainers.has_split(task, data, "validation_step", "val_dataloader"):
        trainer.validate(task, datamodule=data, verbose=False)
        metrics |= trainers.scalars(trainer)
    callbacks.scored.save_final(trainer)
    if trainers.has_split(task, data, "test_step", "test_dataloader"):
        trainer.test(task, datamodule=data, verbose=False)
        metrics |= trainers.scalars(trainer)

    if trainer.is_global_zero:
        if config.export_at_end:
            _export(task, data, folder)
        callbacks.tracking.finish()
        folder.write_summary(
            ddpx_version=ddpx.__version__,
            device=config.device,
            strategy=config.strategy["name"],
            world_size=trainer.world_size,
            steps=trainer.global_step,
            seconds=round(time.monotonic() - start, 1),
            metrics=metrics,
            best=callbacks.best.best,
            report=report,
        )
        folder.upload()
        print(f"Finished at step {trainer.global_step}: {trainers.described(metrics)}".rstrip())
        if (name := config.metric.name) and name not in metrics:
            _say(f"metric.name={name} was never logged.{suggestion(name, metrics)}")


@rank_zero_only
def _after_sigterm(folder: RunFolder) -> None:
    with contextlib.suppress(DDPXError):
        folder.upload()
    if (folder.checkpoints / "last.ckpt").exists():
        _say(f"Stopped by SIGTERM. To continue, add resume=auto run_dir={shlex.quote(str(folder.run_dir))}")
    else:
        _say("Stopped by SIGTERM, before any checkpoint.")


def main(folder: RunFolder) -> int:
    quiet.divert_libraries(folder.path / "libraries.log", first_rank=getattr(rank_zero_only, "rank", 0) == 0)
    try:
        config = folder.read_config()
        folder = RunFolder(folder.path, config.run_dir)
        if folder.evaluation_request.exists():
            evaluation.evaluate(config, folder)
        else:
            train(config, folder)
    except SIGTERMException:  # A SystemExit whose status is 0.
        folder.write_error("Stopped by SIGTERM.")
        _after_sigterm(folder)
        return 128 + signal.SIGTERM
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (DDPXError, MisconfigurationException) as error:
        # A loader's worker sends its error with the whole traceback as the message.
        message = str(error).rpartition(f"{DDPXError.__name__}: ")[2].strip()
        folder.write_error(message)
        quiet.note(traceback.format_exc())
        if identity.external_layout():  # Otherwise the supervising command prints it, once for all ranks.
            print(f"error: {message}", file=sys.stderr)
        return 1
    except Exception as error:
        if folder.read_error() and "by peer" in str(error):  # How eager DDP learns that another rank failed.
            quiet.note(traceback.format_exc())
            return 1
        folder.write_error(traceback.format_exception_only(error)[0].strip())
        raise
    return 0
