"""Run the real Trainer and strategy up to their first update, and keep the graphs unlaunched."""

import contextlib
import logging
import tempfile
import warnings
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from ddpx.backends.xla.planning.dry_run import DryRun
from ddpx.backends.xla.runtime import lazy
from ddpx.errors import DDPXError
from ddpx.lightning.strategy import DDPXStrategy
from ddpx.planning import lone_rank
from ddpx.planning.advice import Job
from ddpx.planning.report import TracedStep
from ddpx.planning.targets import Target

# Accumulation has three graphs however long it is: its start, its middle and its end.
_PHASES = 3
# Only so that schedules have a length, and no traced batch is the last.
_BATCHES = 1000


class _Done(Exception):
    pass


class _Watcher(pl.Callback):
    def __init__(self, dry_run: DryRun, accumulated: int) -> None:
        self._dry_run, self._accumulated = dry_run, accumulated
        self.step: TracedStep | None = None

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        is_middle = 0 < batch_idx < trainer.accumulate_grad_batches - 1
        self._dry_run.repeats = self._accumulated - 2 if is_middle else 1

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *arguments: Any) -> None:
        if arguments[-1] + 1 < trainer.accumulate_grad_batches:
            return
        fell_back = set(lazy.fallback_counts()) - {"aten::_local_scalar_dense"}
        self.step = TracedStep(
            graphs=self._dry_run.graphs,
            cuts=list(trainer.strategy.report()["graph_cuts"]),  # type: ignore[attr-defined]
            fallbacks=sorted(fell_back),
            parameters=sum(parameter.numel() for parameter in module.parameters()),
        )
        raise _Done


class _Repeated(torch.utils.data.Dataset):
    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return _BATCHES

    def __getitem__(self, index: int) -> Any:
        return self._batch


def trace_step(job: Job, target: Target) -> TracedStep:
    """Call this in a process of its own, once."""
    strategy, trainer = job.strategy, job.trainer
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("ddpx").setLevel(logging.ERROR)  # The plan lists what it would warn of.
    warnings.filterwarnings("ignore", module="lightning")
    module, batch = job.build(job.batch_size)
    backend, dry_run = lone_rank.join(target), DryRun()
    backend.access.intercept = dry_run.intercept
    accumulated = trainer.get("accumulate_grad_batches", 1)
    watcher = _Watcher(dry_run, accumulated)
    # Replay launches the graph that tracing does, and a plan writes no files.
    unused: dict[str, Any] = {"replay": False, "hlo_dir": None, "profile_dir": None, "cache_dir": None}
    shortened: dict[str, Any] = {"accumulate_grad_batches": min(accumulated, _PHASES)}
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_Done):
        pl.Trainer(
            **trainer | shortened,
            strategy=DDPXStrategy(**strategy | unused),
            accelerator="cpu",
            devices=1,
            num_nodes=target.chips,
            plugins=[LightningEnvironment()],
            callbacks=[watcher],
            default_root_dir=folder,
            max_epochs=1,
            limit_val_batches=0,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, torch.utils.data.DataLoader(_Repeated(batch), batch_size=None, collate_fn=lambda b: b))
    if watcher.step is None or not watcher.step.graphs:
        raise DDPXError("The module's training step computed nothing on the device, so there is no plan.")
    return watcher.step
