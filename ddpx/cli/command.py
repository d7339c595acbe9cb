"""What Hydra calls for each job: settle the config, run the job, and return its metric."""

import math
import os
import shutil
import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from ddpx.cli import compose, placement, sources, supervise
from ddpx.cli.checks import suggestion
from ddpx.cli.run_folder import RunFolder
from ddpx.cli.schema import Config
from ddpx.errors import DDPXError
from ddpx.membership import identity


class Failed(BaseException):
    """The one job was refused or failed. Hydra would put a line of its own before an Exception."""


def run(composed: DictConfig) -> float:
    """Return the chosen metric. In a sweep a failed job gives NaN, so that the other jobs still run."""
    hydra = HydraConfig.get()
    folder = RunFolder(Path(hydra.runtime.output_dir))
    try:
        return _run(composed, folder)
    except DDPXError as error:
        if hydra.mode != RunMode.MULTIRUN:
            _discard_if_unused(folder)
            raise Failed(str(error)) from error
        folder.write_error(str(error))
        print(f"Job {hydra.job.num} failed: {error}", file=sys.stderr)
        return math.nan


def _run(composed: DictConfig, folder: RunFolder) -> float:
    hydra = HydraConfig.get()
    with compose.plain_errors():
        rehearsal = placement.rehearse(composed, hydra.overrides.task)
    config = placement.place(compose.resolve(composed))
    if identity.was_requeued() and any(folder.checkpoints.glob("*.ckpt")):
        config.resume = "auto"  # SLURM runs a requeued job's command again, and it is to go on.
    _check_resume(config, folder)
    if rehearsal:
        print(
            "This host has no TPU, so this is a rehearsal: the same strategy and step on "
            f"{config.trainer.devices} CPU replicas, at a small size and for a few steps. "
            "For the whole run, name a device: device=cpu or device=gpu.",
            file=sys.stderr,
        )
    put_back_records = folder.remember_records()
    folder.write_config(config)
    folder.summary.unlink(missing_ok=True)
    folder.error.unlink(missing_ok=True)
    recipe = sources.recipe_file(hydra.runtime.choices.get("recipe") or "")
    code = Path(hydra.runtime.cwd, recipe).parent if recipe else None
    if identity.external_layout():
        supervise.become_job(folder, code)
    status = supervise.run_job(folder, code)
    if status != 0:
        put_back_records()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise DDPXError(folder.read_error() or f"The job {ending}.")
    return _metric(config, folder)


def _discard_if_unused(folder: RunFolder) -> None:
    """Hydra makes the folder before the config is checked, so each typo would leave one."""
    if identity.external_layout() or not folder.path.name.endswith(f"-{os.getpid()}"):
        return
    if [entry.name for entry in folder.path.iterdir()] == [".hydra"]:
        shutil.rmtree(folder.path)


def _check_resume(config: Config, folder: RunFolder) -> None:
    if config.resume is None and any(folder.checkpoints.glob("*.ckpt")):
        raise DDPXError(
            f"{folder.path} already holds a checkpoint. Add resume=auto to continue from it, "
            "or choose another hydra.run.dir."
        )
    # Of several hosts, only the first needs to have the file.
    path = config.resume if config.trainer.num_nodes == 1 else None
    if (
        path
        and path != "auto"
        and "://" not in path
        and not Path(path).is_file()
        and not Path(path, "rest.pt").exists()
    ):
        raise DDPXError(f"resume={path} is not a file. Name a .ckpt file, or use resume=auto.")


def _metric(config: Config, folder: RunFolder) -> float:
    name = config.metric.name
    # Of a job on several hosts, only the first writes the summary.
    if name is None or not folder.summary.exists():
        return math.nan
    metrics = folder.read_summary()["metrics"]
    if name not in metrics and HydraConfig.get().mode == RunMode.MULTIRUN:
        raise DDPXError(f"metric.name={name} was never logged.{suggestion(name, metrics)}")
    return math.nan if metrics.get(name) is None else metrics[name]
