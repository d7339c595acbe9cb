"""What one rank of a job does: build it from the config, train, and say how it ended."""

import functools
import shlex
import signal
import sys
import time
import traceback
from datetime import timedelta
from typing import Any

import lightning
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

import ddpx
from ddpx.cli import build, quiet, resuming
from ddpx.cli.callbacks import LastCheckpoint, LastValidation, RunProgress
from ddpx.cli.changed_settings import ChangedSettings
from ddpx.cli.checks import suggestion
from ddpx.cli.metrics_file import MetricsFile
from ddpx.cli.run_folder import RunFolder
from ddpx.cli.schema import Config
from ddpx.errors import DDPXError
from ddpx.host.processes import without_stdout
from ddpx.lightning.checkpoints import AtomicCheckpointIO
from ddpx.lightning.internals import Loops
from ddpx.membership import identity
from ddpx.recipes.data import RecipeData


class _EagerDDP(DDPStrategy):
    def setup_distributed(self) -> None:
        with without_stdout():
            super().setup_distributed()


@rank_zero_only
def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _strategy(config: Config) -> Strategy:
    options = build.strategy_options(config)
    if config.strategy["name"] == "ddp":
        options["timeout"] = timedelta(seconds=options["timeout"])
        return _EagerDDP(**options, checkpoint_io=AtomicCheckpointIO())
    return ddpx.DDPXStrategy(**options)


def _trainer(config: Config, folder: RunFolder, *callbacks: lightning.Callback) -> lightning.Trainer:
    bar = [RunProgress()] if config.trainer.enable_progress_bar else []
    users = build.instantiate(config.callbacks, "callbacks")
    return lightning.Trainer(
        **config.trainer.model_dump(),
        accelerator=config.device,
        strategy=_strategy(config),
        default_root_dir=folder.path,
        logger=[MetricsFile(folder.path), *build.instantiate(config.logger, "logger").values()],
        callbacks=[
            ChangedSettings(config, users),  # First, since others may add to the optimizers.
            LastCheckpoint(folder.checkpoints, config.checkpoint_every_n_steps),
            *bar,
            *callbacks,
            *users.values(),
        ],
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )


def _has_split(task: lightning.LightningModule, data: Any, step: str, loader: str) -> bool:
    return is_overridden(step, task) and (is_overridden(loader, task) or is_overridden(loader, data))


def _scalars(trainer: lightning.Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}


def train(config: Config, folder: RunFolder) -> None:
    """Fit, evaluate the final weights, and write the summary."""
    start = time.monotonic()
    replicas = int(config.trainer.devices) * int(config.trainer.num_nodes)
    _say(f"{config.strategy['name']} on {replicas} x {config.device.upper()}, in {folder.path}")
    lightning.seed_everything(config.seed, workers=True, verbose=False)
    data = build.build_data(config)
    if isinstance(data, RecipeData):
        data.load(replicas)  # Bad data is refused before the other ranks start.
    task = build.build_task(config, data, replicas)
    validation = LastValidation()
    trainer = _trainer(config, folder, validation)

    resuming.allow_plain_data()
    loops = Loops(trainer)
    loops.around_checkpoint_choice(functools.partial(resuming.choose, config.resume, folder, trainer))
    trainer.fit(task, datamodule=data, weights_only=True)
    loops.restore()
    # Under SLURM, Lightning would evaluate the weights that it saved when the job was requeued.
    loops.around_checkpoint_choice(lambda _: None)
    report = trainer.strategy.report() if hasattr(trainer.strategy, "report") else None
    metrics = _scalars(trainer)
    # Lightning does not validate when max_steps ends a run mid-epoch.
    if validation.step != trainer.global_step and _has_split(task, data, "validation_step", "val_dataloader"):
        trainer.validate(task, datamodule=data, verbose=False)
        metrics |= _scalars(trainer)
    if _has_split(task, data, "test_step", "test_dataloader"):
        trainer.test(task, datamodule=data, verbose=False)
        metrics |= _scalars(trainer)

    if trainer.is_global_zero:
        folder.write_summary(
            ddpx_version=ddpx.__version__,
            device=config.device,
            strategy=config.strategy["name"],
            world_size=trainer.world_size,
            steps=trainer.global_step,
            seconds=round(time.monotonic() - start, 1),
            metrics=metrics,
            report=report,
        )
        print(
            f"Finished at step {trainer.global_step}:", *(f"{k}={v:.4f}" for k, v in sorted(metrics.items()))
        )
        if (name := config.metric.name) and name not in metrics:
            _say(f"metric.name={name} was never logged.{suggestion(name, metrics)}")


def _stop_notice(folder: RunFolder) -> str:
    if not (folder.checkpoints / "last.ckpt").exists():
        return "Stopped by SIGTERM, before any checkpoint."
    return f"Stopped by SIGTERM. To continue, add resume=auto hydra.run.dir={shlex.quote(str(folder.path))}"


def main(folder: RunFolder) -> int:
    quiet.divert_libraries(folder.path / "libraries.log", first_rank=getattr(rank_zero_only, "rank", 0) == 0)
    try:
        train(folder.read_config(), folder)
    except SIGTERMException:  # A SystemExit whose status is 0.
        _say(_stop_notice(folder))
        folder.write_error("Stopped by SIGTERM.")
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
