"""The ways to train a workload on one GPU. All but the hand-written loops run one LightningModule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

import ddpx
from benchmarks.fitting import TRAINER_OPTIONS, Clock, Losses
from benchmarks.gpu import cuda_graph
from benchmarks.gpu.backends import BACKENDS, Backend
from benchmarks.gpu.job import CLIP_NORM, Job
from benchmarks.gpu.stopwatch import Stopwatch
from benchmarks.gpu.workloads import WithLoss, workload_of
from benchmarks.workloads import Batch, Batches, schedule

BASELINE = "lightning"
_DISTINCT_BATCHES = 4


class _Task(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model, self._optimizer = job.model, job.workload.optimizer

    def training_step(self, batch: Batch) -> Tensor:
        loss = self.model(*batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer([each for each in self.parameters() if each.requires_grad])
        return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]


class _CompiledTask(_Task):
    def __init__(self, job: Job, mode: str) -> None:
        super().__init__(job)
        job.use_channels_last()
        job.build_no_masks()
        self.model, self._optimizer = job.compiled(mode), partial(job.workload.optimizer, fused=True)

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        """Under mixed precision, Lightning refuses to clip for a fused optimizer."""
        torch.nn.utils.clip_grad_norm_(self.parameters(), CLIP_NORM)


class _GraphedTask(_CompiledTask):
    """`reduce-overhead` overwrites its outputs at each batch, so gradients that accumulate need a place."""

    def on_train_start(self) -> None:
        if self.trainer.accumulate_grad_batches > 1:
            for parameter in self.trainer.optimizers[0].param_groups[0]["params"]:
                parameter.grad = torch.zeros_like(parameter)

    def on_train_batch_start(self, *_: Any) -> None:  # type: ignore[override]
        torch.compiler.cudagraph_mark_step_begin()

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=self.trainer.accumulate_grad_batches == 1)


def _fit(job: Job, task: _Task, strategy: Any = "auto") -> None:
    lightning.Trainer(
        strategy=strategy,
        accelerator=job.device_type,
        devices=1,
        plugins=[LightningEnvironment()],  # Looking for a cluster would start MPI, where mpi4py is installed.
        precision=job.workload.precision,
        max_epochs=1,
        accumulate_grad_batches=job.workload.accumulate,
        gradient_clip_val=CLIP_NORM,
        callbacks=[Clock(job.stopwatch.after)],
        logger=Losses(job.stopwatch.losses),
        **TRAINER_OPTIONS,
    ).fit(task, job.batches)


def _ddpx(options: Mapping[str, Any], job: Job) -> None:
    _fit(job, _Task(job), ddpx.DDPXStrategy(**options))


@dataclass(frozen=True)
class Contender:
    train: Callable[[Job], None]
    # What a rehearsal runs in the place of code that needs CUDA.
    stand_in: str = ""
    backend: Backend | None = None

    @property
    def is_xla(self) -> bool:
        return self.backend is not None and self.backend.is_xla


_NO_INDUCTOR, _NO_GRAPH = "traced without inductor", "plain calls in place of a CUDA graph"
CONTENDERS = {
    BASELINE: Contender(lambda job: _fit(job, _Task(job))),
    **{f"ddpx-{name}": Contender(partial(_ddpx, each.options), "", each) for name, each in BACKENDS.items()},
    "compile": Contender(lambda job: _fit(job, _CompiledTask(job, "default")), _NO_INDUCTOR),
    "reduce-overhead": Contender(
        lambda job: _fit(job, _GraphedTask(job, "reduce-overhead")), f"{_NO_INDUCTOR}; {_NO_GRAPH}"
    ),
    "graph": Contender(cuda_graph.train, _NO_GRAPH),
    "graph-compile": Contender(partial(cuda_graph.train, is_compiled=True), f"{_NO_INDUCTOR}; {_NO_GRAPH}"),
}


def _pinned(make: Callable[[torch.Generator], Batch], generator: torch.Generator) -> Batch:
    inputs, labels = make(generator)
    return inputs.pin_memory(), labels.pin_memory()


def measure(workload_name: str, contender_name: str, kind: str) -> None:
    """Runs in a process of the pool, which the stopwatch ends."""
    workload, contender = workload_of(workload_name, kind == "cpu"), CONTENDERS[contender_name]
    if kind == "gpu" and not contender.is_xla:  # As a loader with pin_memory=True gives them.
        workload = replace(workload, batch=partial(_pinned, workload.batch))
    torch.manual_seed(0)
    model, batches = WithLoss(workload.model()), Batches(workload, rank=0, distinct=_DISTINCT_BATCHES)
    device_type, stopwatch = "cuda" if kind == "gpu" else "cpu", Stopwatch(model, kind)
    contender.train(
        Job(workload=workload, model=model, batches=batches, stopwatch=stopwatch, device_type=device_type)
    )
    raise RuntimeError("Training ended before its steps were timed.")
