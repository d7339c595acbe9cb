"""What Hydra calls for each job: settle the config, run the job, and return its metric."""

import contextlib
import copy
import math
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from ddpx import storage
from ddpx.cli import preview, supervise
from ddpx.cli.config import compose, placement, recipe_files
from ddpx.cli.config.checks import suggestion
from ddpx.cli.config.schema import Config
from ddpx.cli.folder import claims, run_folder
from ddpx.cli.folder.run_folder import RunFolder, write_whole
from ddpx.cli.sweeps import device_leases
from ddpx.errors import DDPXError
from ddpx.membership import identity


class RunStart(Callback):
    """Hydra builds this from `conf/config.yaml`. Its record waits until the folder is known to be free."""

    record_folder: ClassVar[str | None] = None

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        RunStart.record_folder = config.hydra.output_subdir
        with read_write(config.hydra):
            config.hydra.output_subdir = None


def _write_hydras_record(composed: DictConfig, folder: Path) -> None:
    if RunStart.record_folder is not None:
        (record := folder / RunStart.record_folder).mkdir(parents=True, exist_ok=True)
        hydra: Any = HydraConfig.get()
        parts = {"config": composed, "hydra": {"hydra": hydra}, "overrides": hydra.overrides.task}
        for name, part in parts.items():
            write_whole(record / f"{name}.yaml", OmegaConf.to_yaml(part))


def run(composed: DictConfig) -> float:
    """Return the chosen metric. In a sweep a failed job gives NaN, so that the other jobs still run."""
    hydra = HydraConfig.get()
    folder = RunFolder(Path(hydra.runtime.output_dir))
    try:
        return _run(composed, folder)
    except DDPXError as error:
        if hydra.mode != RunMode.MULTIRUN:
            _discard_if_unused(folder)
            raise supervise.Failed(str(error)) from error
        folder.write_error(str(error))
        print(f"Job {hydra.job.num} failed: {error}", file=sys.stderr)
        return math.nan


def _run(composed: DictConfig, folder: RunFolder) -> float:
    hydra, as_composed = HydraConfig.get(), copy.deepcopy(composed)
    with compose.plain_errors():
        rehearsal = placement.rehearse(composed, hydra.overrides.task)
    config = placement.place(compose.resolve(composed, hydra.overrides.task))
    storage.configure(config.locations(), config.storage_options)
    recipe = recipe_files.recipe_file(hydra.runtime.choices.get("recipe") or "")
    if recipe:
        config.recipe_folder = str(Path(hydra.runtime.cwd, recipe).parent)
    if config.show_rows:
        _discard_if_unused(folder)
        preview.show_rows(config, config.show_rows)
        return math.nan
    if config.run_dir and hydra.mode == RunMode.MULTIRUN:
        config.run_dir = str(storage.at(config.run_dir) / str(hydra.sweep.subdir))
    folder = RunFolder(folder.path, config.run_dir)
    with _claimed(folder, config) as held:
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
        put_back_records = folder.remember_records() if held else lambda: None
        if held:
            _write_hydras_record(as_composed, folder.path)
            folder.write_config(config)
            folder.summary.unlink(missing_ok=True)
        folder.error.unlink(missing_ok=True)
        variables = {} if held else run_folder.as_environment(config)
        if identity.external_layout():
            supervise.become_job(folder, config.recipe_folder, variables | claims.as_environment(held))
        with _own_devices(config) as own:
            status = supervise.run_job(folder, config.recipe_folder, variables | own)
        if status != 0:
            put_back_records()
            folder.write_error(str(error := supervise.failure(folder, status)))
            folder.upload_error()
            if status == 128 + signal.SIGTERM and HydraConfig.get().mode != RunMode.MULTIRUN:
                raise supervise.Stopped(signal.SIGTERM)  # It went to a rank, and not to this command.
            raise error
        return _metric(config, folder)


@contextlib.contextmanager
def _claimed(folder: RunFolder, config: Config) -> Iterator[list[claims.Claim]]:
    """A launcher may run this command many times for one job. Only the first holds the claims."""
    is_first, job = _role_in_job(config)
    is_one = isinstance(folder.run_dir, Path) and folder.run_dir.resolve() == folder.path.resolve()
    paths = [folder.path] if is_one else [folder.run_dir, folder.path]
    with contextlib.ExitStack() as stack:
        for path in () if is_first else paths:
            claims.join(path, job)
        yield [stack.enter_context(claims.held(path, job)) for path in paths if is_first]


def _role_in_job(config: Config) -> tuple[bool, str]:
    """Whether this is the job's first process, and a name that all of them arrive at.

    The master's address is no part of that, since each host may have its own name for it.
    """
    values = os.environ
    if identity.external_layout():
        given = identity.from_environment()
        return given.rank == 0, f"{values.get('TORCHELASTIC_RUN_ID') or identity.slurm_job()}:{given.port}"
    ranks = [
        values.get(name) for name in ("NODE_RANK", "GROUP_RANK", "RANK") if config.trainer.num_nodes != 1
    ]
    is_first = next(filter(None, ranks), "0") == "0" == (values.get("LOCAL_RANK") or "0")
    return is_first, f":{values.get('MASTER_PORT', '')}"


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
    with contextlib.suppress(OSError):
        folder.path.rmdir()


def _check_resume(config: Config, folder: RunFolder) -> None:
    if config.resume is None and folder.has_checkpoint():
        raise DDPXError(
            f"{folder.run_dir} already holds a checkpoint. Add resume=auto to continue from it, "
            "or choose another run_dir."
        )
    # Of several hosts, only the first needs to have the file.
    if not (path := config.resume) or path == "auto" or "://" in path or config.trainer.num_nodes != 1:
        return
    if not Path(path).is_file() and not any(Path(path, name).exists() for name in ("rest.pt", "latest")):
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
