"""The ways to train a workload. All but the hand-written loop run one LightningModule by `Trainer.fit`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import lightning
import torch
import torch_xla
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.strategies import SingleDeviceXLAStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import Accuracy

from benchmarks.fitting import LOG_EVERY, TRAINER_OPTIONS, Clock, Losses
from benchmarks.porting import Case
from benchmarks.probe import Probe
from benchmarks.workloads import CLASSES, Batch, Batches, Workload, loss_of, schedule
from ddpx import DDPXStrategy
from ddpx.lightning.throughput import monitor_for


@dataclass(frozen=True, kw_only=True)
class Job:
    workload: Workload
    model: nn.Module
    batches: Batches
    replicas: int
    probe: Probe


class _Task(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model, self._optimizer = job.model, job.workload.optimizer

    def training_step(self, batch: Batch) -> Tensor:
        loss = loss_of(self.model, batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer(self.parameters())
        return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]


class _MonitoredTask(_Task):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.accuracy, self._is_timed = Accuracy("multiclass", num_classes=CLASSES), job.workload.is_timed

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:  # type: ignore[override]
        logits = self.model(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("loss", loss, prog_bar=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        if self._is_timed:
            self.finished_at = time.time()
        return loss


class _XLAOnCPU(XLAAccelerator):
    """Lightning's XLA accelerator counts TPUs only."""

    @staticmethod
    def is_available() -> bool:  # type: ignore[override]
        return True

    @staticmethod
    def parse_devices(devices: Any) -> int:
        return 1

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("xla", 0)]


def _fit(
    job: Job, strategy: Any, accelerator: Any = "cpu", *, compiled: bool = False, logs: bool = False
) -> None:
    task = (_MonitoredTask if job.workload.is_monitored else _Task)(job)
    if compiled:
        task.model = torch.compile(task.model)  # type: ignore[assignment]
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=accelerator,
        devices=job.replicas,
        precision=job.workload.precision,
        max_epochs=1,
        callbacks=[Clock(job.probe.after), *([monitor_for(task, strategy, None)] if logs else [])],
        gradient_clip_val=1.0 if job.workload.is_monitored else None,
        logger=Losses(job.probe.losses),
        **TRAINER_OPTIONS,
    )
    trainer.fit(task, job.batches)


def _tuned_ddp(job: Job, *, compiled: bool = False) -> None:
    """With `channels_last`, which convolutions pass on from their weights, and a fused optimizer."""
    job.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    workload = replace(job.workload, optimizer=partial(job.workload.optimizer, fused=True))
    _fit(replace(job, workload=workload), "ddp", compiled=compiled)


def _ddpx(job: Job, **options: Any) -> None:
    _fit(job, DDPXStrategy(**options))


def _lightning_xla(job: Job) -> None:
    _fit(job, SingleDeviceXLAStrategy(torch_xla.device()), _XLAOnCPU())


def _hand_written_loop(job: Job) -> None:
    model = job.model.to("xla")
    optimizer = job.workload.optimizer(model.parameters())
    scheduler = schedule(optimizer)

    @torch_xla.compile
    def step(batch: Batch) -> Tensor:
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    job.probe.after(0)
    for number, (inputs, labels) in enumerate(job.batches, start=1):
        loss = step((inputs.to("xla"), labels.to("xla")))
        scheduler.step()
        job.probe.after(number)
        if number % LOG_EVERY == 0:
            job.probe.losses[number] = loss.item()


def _fsdp2(job: Job) -> None:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh, model = torch.distributed.device_mesh.init_device_mesh("cpu", (job.replicas,)), job.model
    for module in (*model.get_submodule("model.model.layers").children(), model):
        fully_shard(module, mesh=mesh)
    scheduler = schedule(optimizer := job.workload.optimizer(model.parameters()))
    job.probe.after(0)
    for number, batch in enumerate(job.batches, start=1):
        (loss := loss_of(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        job.probe.losses[number] = loss.item()
        job.probe.after(number)


def fit_ported(case: Case, contender: str, probe: Probe) -> None:
    """At default settings, so with the sanity check."""
    lightning.seed_everything(0, verbose=False)
    module = case.module()
    training, validation = ([case.batch() for _ in range(n)] for n in (case.steps, case.validation_batches))
    probe.after(0)
    lightning.Trainer(
        strategy="ddp" if contender == "ddp" else DDPXStrategy(pad_to_buckets=case.is_padded),
        accelerator="cpu",
        devices=1,
        max_epochs=1,
        logger=Losses(probe.losses),
        **TRAINER_OPTIONS,
    ).fit(module, *(DataLoader(part, batch_size=None) for part in (training, validation) if part))  # type: ignore[arg-type]
    probe.after(1)


@dataclass(frozen=True)
class Contender:
    train: Callable[[Job], None]
    replicas: tuple[int, ...] = (1, 2)
    xla: bool = True
    by_default: bool = True
    mixes_precisions: bool = True


CONTENDERS = {
    "ddpx-replay": Contender(_ddpx),
    "ddpx-traced": Contender(partial(_ddpx, replay=False)),
    "ddpx-zero": Contender(partial(_ddpx, zero=True), replicas=(2,)),
    "ddpx-no-kernels": Contender(partial(_ddpx, cpu_kernels=False), by_default=False),
    # With what the command line logs: the gradients' norm, the rate and the throughput.
    "ddpx-logged": Contender(lambda job: _fit(job, DDPXStrategy(), logs=True), by_default=False),
    "ddpx-eager": Contender(partial(_ddpx, backend="eager"), xla=False),
    "ddpx-native": Contender(partial(_ddpx, backend="native"), xla=False, by_default=False),
    "ddpx-native-compile": Contender(
        partial(_ddpx, backend="native", compile=True), xla=False, by_default=False
    ),
    "ddpx-fsdp": Contender(partial(_ddpx, fsdp=True), by_default=False),
    "ddpx-fsdp-eager": Contender(partial(_ddpx, fsdp=True, backend="eager"), xla=False, by_default=False),
    "fsdp2": Contender(_fsdp2, xla=False, by_default=False, mixes_precisions=False),
    # Stock torch_xla has no collectives between CPU processes.
    "lightning-xla": Contender(_lightning_xla, replicas=(1,), mixes_precisions=False),
    "xla-loop": Contender(_hand_written_loop, replicas=(1,), mixes_precisions=False),
    "ddp": Contender(partial(_fit, strategy="ddp"), xla=False),
    "ddp-tuned": Contender(_tuned_ddp, xla=False),
    "ddp-compile": Contender(partial(_tuned_ddp, compiled=True), xla=False),
}
