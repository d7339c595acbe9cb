"""What training and evaluation from the command line share: the Trainer, and scoring a task with it."""

from datetime import timedelta
from typing import Any

import lightning
from lightning.pytorch.plugins.environments import MPIEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden

import ddpx
from ddpx.cli.config import build
from ddpx.cli.config.schema import Config
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.errors import DDPXError
from ddpx.host.processes import without_stdout
from ddpx.lightning import throughput
from ddpx.lightning.checkpoints import AtomicCheckpointIO
from ddpx.patches import Changes


class _EagerDDP(DDPStrategy):
    def setup_distributed(self) -> None:
        with without_stdout():
            super().setup_distributed()


def strategy_of(config: Config) -> Strategy:
    options = build.strategy_options(config)
    if config.strategy["name"] == "ddp":
        options["timeout"] = timedelta(seconds=options["timeout"])
        return _EagerDDP(**options, checkpoint_io=AtomicCheckpointIO())
    return ddpx.DDPXStrategy(**options)


def trainer_of(config: Config, folder: RunFolder, **own: Any) -> lightning.Trainer:
    """`own` are the strategy, the loggers, the callbacks, and what else the job decides."""
    options: dict[str, Any] = {"enable_model_summary": False, "num_sanity_val_steps": 0}
    options |= build.instantiate(config.trainer.model_dump(), "trainer")
    try:
        with Changes() as changes:
            # Asking starts MPI wherever mpi4py is installed, which can fail or hang. No job here uses it.
            changes.set(MPIEnvironment, "detect", staticmethod(lambda: False))
            trainer = lightning.Trainer(
                **options | own, accelerator=config.device, default_root_dir=folder.path
            )
    except (ValueError, TypeError) as error:
        raise DDPXError(f"The Trainer refuses its settings: {error}") from error
    profiler: Any = trainer.profiler  # type: ignore[attr-defined]
    if isinstance(options.get("profiler"), str):  # Its report would be lost among the libraries' logs.
        profiler.dirpath, profiler.filename = folder.path, "profile"
    return trainer


def has_split(task: lightning.LightningModule, data: Any, step: str, loader: str) -> bool:
    return is_overridden(step, task) and (is_overridden(loader, task) or is_overridden(loader, data))


def scalars(trainer: lightning.Trainer) -> dict[str, float]:
    logged = trainer.callback_metrics.items()
    return {
        name: float(each)
        for name, each in logged
        if each.numel() == 1 and not name.startswith(throughput.PREFIX)
    }


def described(metrics: dict[str, float]) -> str:
    return " ".join(f"{name}={value:.4f}" for name, value in sorted(metrics.items()))
