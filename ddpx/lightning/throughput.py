"""Log a run's learning rate, gradient norm, throughput and MFU, with no read from the device."""

import contextlib
import statistics
import time
from typing import Any

import lightning.pytorch as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ddpx.dispatch_modes import run_operator
from ddpx.lightning.batches import samples_and_tokens
from ddpx.lightning.internals import Loops
from ddpx.lightning.precision import FullPrecision
from ddpx.lightning.strategy import DDPXStrategy
from ddpx.nested import named_leaves
from ddpx.optim import updates

PREFIX = "run/"


class _CountingFlops(TorchDispatchMode):
    """Uses torch's formulas. `FlopCounterMode` decomposes operators, which changes the step's numbers."""

    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result = run_operator(operator, args, kwargs)
        if formula := flop_registry.get(operator.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        elif "flash_attention_for_cpu" in operator.name():
            is_backward = "backward" in operator.name()
            query, key = args[is_backward:][:2]
            self.total += 4 * query.numel() * key.shape[2] * (1 + is_backward)
        return result


class ThroughputMonitor(pl.Callback):
    def __init__(self, peak_flops: float | None) -> None:
        self._peak_flops = peak_flops
        self._rates: list[Any] = []
        self._batches = self._samples = self._tokens = 0
        self._seconds, self._since = 0.0, time.perf_counter()
        self._in_graphs: dict[tuple[str, str], float] = {}
        self._in_eager: _CountingFlops | None = None
        self._first_batch = contextlib.ExitStack()

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        strategy, self._module = trainer.strategy, module
        if isinstance(plugin := strategy.precision_plugin, FullPrecision) and type(self) is ThroughputMonitor:
            plugin.on_gradient_norm = self._log_norm
        if self._peak_flops and isinstance(strategy, DDPXStrategy) and strategy.root_device.type == "xla":
            strategy._running.stats.flops = self._in_graphs
        elif self._peak_flops:
            self._in_eager = _CountingFlops()
        self._since = time.perf_counter()

    def _log_norm(self, norm: torch.Tensor) -> None:
        self._module.log(f"{PREFIX}grad_norm", norm, batch_size=1)

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, index: int) -> None:
        # By the batch's end, the scheduler has set the next step's.
        self._rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
        samples, tokens = samples_and_tokens(named_leaves({"batch": batch}))
        self._batches += 1
        self._samples += samples
        self._tokens += tokens
        if self._in_eager is not None and not self._in_eager.total:
            self._first_batch.enter_context(self._in_eager)

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        self._first_batch.close()
        if not Loops(trainer).will_write_step_metrics:
            return
        now = time.perf_counter()
        seconds, self._seconds, self._since = self._seconds + now - self._since, 0.0, now
        values = {f"lr_{index}" if index else "lr": float(rate) for index, rate in enumerate(self._rates)}
        counts = {"samples_per_second": self._samples, "tokens_per_second": self._tokens}
        values |= {name: count * trainer.world_size / seconds for name, count in counts.items() if count}
        if self._peak_flops and (flops := self._flops_a_batch()):
            values["mfu"] = flops * self._batches / seconds / self._peak_flops
        self._batches = self._samples = self._tokens = 0
        for name, value in values.items():
            module.log(PREFIX + name, torch.tensor(value, device="cpu"), batch_size=1)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._seconds += time.perf_counter() - self._since

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._since = time.perf_counter()

    def on_exception(self, *_: Any) -> None:
        self._first_batch.close()

    def _flops_a_batch(self) -> float:
        graphs = [flops for (step, _), flops in self._in_graphs.items() if step == "training step"]
        return self._in_eager.total if self._in_eager else statistics.fmean(graphs or [0])


class _MonitorWithHook(ThroughputMonitor):
    """For runs that do not clip through ddpx's plugin. Under ZeRO, this hook costs whole gradients."""

    def on_before_optimizer_step(self, trainer: pl.Trainer, module: Any, optimizer: Any) -> None:
        if (norm := updates.gradient_norm(optimizer)) is not None:
            self._log_norm(norm)


def monitor_for(module: pl.LightningModule, strategy: Any, peak_flops: float | None) -> ThroughputMonitor:
    clips_by_plugin = isinstance(strategy, DDPXStrategy) and module.automatic_optimization
    return (ThroughputMonitor if clips_by_plugin else _MonitorWithHook)(peak_flops)
