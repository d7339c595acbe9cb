"""What Hydra calls for each job: settle the config, run the job, and return its metric."""

import contextlib
import dataclasses
import math
import os
import shutil
import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from ddpx import storage
from ddpx.cli import compose, device_leases, placement, sources, supervise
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
    config = placement.place(compose.resolve(composed, hydra.overrides.task))
    storage.configure(config.locations(), config.storage_options)
    if config.run_dir and hydra.mode == RunMode.MULTIRUN:
        config.run_dir = str(storage.at(config.run_dir) / str(hydra.sweep.subdir))
    folder = dataclasses.replace(folder, run_dir=config.run_dir)
    if recipe := sources.recipe_file(hydra.runtime.choices.get("recipe") or ""):
        config.recipe_folder = str(Path(hydra.runtime.cwd, recipe).parent)
    if identity.was_requeued() and folder.has_checkpoint():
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
    folder.try_home()
    code = Path(config.recipe_folder) if config.recipe_folder else None
    if identity.external_layout():
        supervise.become_job(folder, code)
    with _own_devices(config) as own:
        status = supervise.run_job(folder, code, own)
    if status != 0:
        put_back_records()
        folder.write_error(str(error := supervise.failure(folder, status)))
        folder.send_error_home()
        raise error
    return _metric(config, folder)


def _own_devices(config: Config) -> contextlib.AbstractContextManager[dict[str, str]]:
    hydra = HydraConfig.get()
    if config.device == "cpu" or hydra.mode != RunMode.MULTIRUN or "Slurm" in hydra.launcher._target_:
        return contextlib.nullcontext({})  # SLURM gives each job its devices.
    sweep = Path(hydra.runtime.cwd, hydra.sweep.dir)
    return device_leases.leased(sweep, config.device, int(config.trainer.devices))


def _discard_if_unused(folder: RunFolder) -> None:
    """Hydra makes the folder before the config is checked, so each typo would leave one."""
    if identity.external_layout() or not folder.path.name.endswith(f"-{os.getpid()}"):
        return
    if [entry.name for entry in folder.path.iterdir()] == [".hydra"]:
        shutil.rmtree(folder.path)


def _check_resume(config: Config, folder: RunFolder) -> None:
    if config.resume is None and folder.has_checkpoint():
        raise DDPXError(
            f"{folder.home} already holds a checkpoint. Add resume=auto to continue from it, "
            "or choose another run_dir."
        )
    # Of several hosts, only the first needs to have the file.
    path = config.resume if config.trainer.num_nodes == 1 else None
    if (
        path
        and path != "auto"
        and "://" not in path
        and not Path(path).is_file()
        and not any(Path(path, name).exists() for name in ("rest.pt", "latest"))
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
