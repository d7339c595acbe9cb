"""A sweep's start, and its closing table: read from the jobs' folders, so that any launcher will do."""

import contextlib
import csv
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, read_write

from ddpx import storage
from ddpx.cli.config.overrides import key_of
from ddpx.cli.folder import claims
from ddpx.cli.folder.csv_text import as_text
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.errors import DDPXError
from ddpx.membership import identity


@dataclass(frozen=True, kw_only=True)
class _Job:
    folder: Path
    overrides: dict[str, str]
    metrics: dict[str, float | None]
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Sweep:
    folder: Path
    metric: str | None
    mode: str
    # When each job folder was last used before this sweep, to leave an earlier sweep's jobs out of the table.
    earlier: dict[Path, int]

    def finish(self) -> bool:
        """Print and save the table, best first. Return whether every job finished."""
        started = [path for path, time in _job_folders(self.folder).items() if time != self.earlier.get(path)]
        jobs = sorted((_read_job(path) for path in started), key=self._rank)
        if not jobs:
            return False
        keys = list(dict.fromkeys(key for job in jobs for key in job.overrides))
        varied = [key for key in keys if len({job.overrides.get(key) for job in jobs}) > 1]
        metrics = sorted({name for job in jobs for name in job.metrics}, key=lambda n: (n != self.metric, n))
        with open(self.folder / "results.csv", "w", encoding="utf-8", newline="") as file:
            rows = self._rows(jobs, keys, metrics)
            csv.writer(file).writerows([as_text(cell) for cell in row] for row in rows)
        print(f"\n{_aligned(self._rows(jobs, varied, metrics))}\nSaved as {self.folder / 'results.csv'}")
        return all(job.error is None for job in jobs)

    def _rank(self, job: _Job) -> tuple[bool, float, int, Path]:
        value = job.metrics.get(self.metric or "")
        score = math.inf if value is None else -value if self.mode == "max" else value
        return job.error is not None, score, len(job.folder.name), job.folder

    def _rows(self, jobs: list[_Job], keys: list[str], metrics: list[str]) -> list[list[Any]]:
        return [["job", *keys, *metrics, "status"]] + [
            [
                str(job.folder.relative_to(self.folder)),
                *(job.overrides.get(key) for key in keys),
                *(job.metrics.get(name) for name in metrics),
                "done" if job.error is None else "failed: " + " ".join(job.error.split()),
            ]
            for job in jobs
        ]


def _job_folders(sweep: Path) -> dict[Path, int]:
    return {file.parents[1]: file.stat().st_mtime_ns for file in sweep.glob("**/.hydra/overrides.yaml")}


def _read_job(path: Path) -> _Job:
    folder = RunFolder(path)
    overrides = yaml.safe_load((path / ".hydra" / "overrides.yaml").read_text(encoding="utf-8"))
    finished = folder.summary.exists()
    return _Job(
        folder=path,
        overrides={key_of(each): each.partition("=")[2] for each in overrides},
        metrics=folder.read_summary()["metrics"] if finished else {},
        error=folder.read_error() or (None if finished else "It did not finish."),
    )


def _jobs_of(sweep: storage.Place) -> list[storage.Place]:
    """The job folders of the latest sweep there. A URL has no table, only each job's `run_dir`."""
    if not isinstance(sweep, Path):
        return [each for each in storage.children(sweep) if (each / "config.yaml").exists()]
    if (table := sweep / "results.csv").exists():
        with open(table, encoding="utf-8", newline="") as file:
            return [sweep / row["job"] for row in csv.DictReader(file) if "job" in row]
    return [*sorted(_job_folders(sweep))] if (sweep / "multirun.yaml").exists() else []


def best_job(sweep: storage.Place, by_best: bool) -> storage.Place | None:
    """The folder of the finished job with the best final score, or best `best.ckpt`. None for no sweep."""
    if not (jobs := _jobs_of(sweep)):
        return None
    scores, metrics = [], set()
    for job in (each for each in jobs if (each / "summary.json").exists()):
        config = yaml.safe_load((job / "config.yaml").read_bytes())
        summary = json.loads((job / "summary.json").read_bytes())
        name, mode = config["metric"]["name"], config["metric"]["mode"]
        value = (summary.get("best") or {}).get("value") if by_best else summary["metrics"].get(name)
        metrics.add(name)
        if value is not None:
            is_elsewhere = config.get("run_dir") and not (job / "checkpoints").exists()
            run_dir = storage.at(config["run_dir"]) if is_elsewhere else job
            scores.append(((-value if mode == "max" else value, len(job.name), job.name), run_dir))
    if not scores or len(metrics) > 1:
        cause = "its jobs have different metrics" if scores else "none of its jobs has finished with a score"
        raise DDPXError(f"The sweep {sweep} has no best job: {cause}. Name one, as in run={jobs[0]}.")
    return min(scores, key=lambda each: each[0])[1]


def _aligned(rows: list[list[Any]]) -> str:
    cells = [[f"{c:.5g}" if isinstance(c, float) else "-" if c is None else c for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class SweepStart(Callback):
    """Hydra builds this from `conf/config.yaml`. It turns exceptions here into warnings, hence `sys.exit`."""

    started: ClassVar[Sweep | None] = None
    # Holds the claim on the sweep's folder, until the table is written.
    claim: ClassVar[contextlib.ExitStack] = contextlib.ExitStack()

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if identity.external_layout() or identity.is_started_by_hand():
            sys.exit("error: A sweep starts its own processes. Run it without torchrun, srun or RANK.")
        if config.hydra.output_subdir != ".hydra":
            sys.exit("error: The sweep's table needs hydra.output_subdir=.hydra.")
        if "direction" in config.hydra.sweeper:
            _aim_optuna(config)
        folder = Path(config.hydra.sweep.dir).absolute()
        try:
            SweepStart.claim.enter_context(claims.held(folder))
        except DDPXError as error:
            sys.exit(f"error: {str(error).replace('run_dir', 'hydra.sweep.dir')}")
        SweepStart.started = Sweep(
            folder=folder, metric=config.metric.name, mode=config.metric.mode, earlier=_job_folders(folder)
        )


def _aim_optuna(config: DictConfig) -> None:
    """Optuna minimizes unless told otherwise, which would find the worst accuracy."""
    if config.metric.name is None:
        sys.exit("error: Optuna needs metric.name, the logged value to optimize.")
    direction = "maximize" if config.metric.mode == "max" else "minimize"
    for override in config.hydra.overrides.hydra:
        if override.startswith("hydra.sweeper.direction=") and not override.endswith(direction):
            sys.exit(
                f"error: {override} contradicts metric.mode={config.metric.mode}. Set metric.mode alone."
            )
    with read_write(config.hydra.sweeper):
        config.hydra.sweeper.direction = direction
