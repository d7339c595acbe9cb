"""Log a run's learning rate, gradient norm, throughput and MFU, with no read from the device."""

import contextlib
import time
from collections.abc import Hashable, Iterator
from typing import Any

import lightning.pytorch as pl
import torch

from ddpx import flops
from ddpx.capture.arguments import named_leaves
from ddpx.lightning.batches import samples_and_tokens
from ddpx.lightning.internals import Loops
from ddpx.lightning.precision import FullPrecision
from ddpx.lightning.strategy import DDPXStrategy
from ddpx.optim import updates
from ddpx.patches import Changes

PREFIX = "run/"
# Counting slows a batch, so shapes that never come back are not counted for ever.
_MOST_FORMS = 256


class ThroughputMonitor(pl.Callback):
    def __init__(self, peak_flops: float | None) -> None:
        self._peak_flops = peak_flops
        self._rates: list[Any] = []
        self._samples = self._tokens = 0
        self._seconds, self._since = 0.0, time.perf_counter()
        # A batch's FLOPs by its shapes, and those of each batch since the last row. 0 stands for unknown.
        self._known_flops: dict[Hashable, float] = {}
        self._flops: list[float] = []
        self._batch = contextlib.ExitStack()

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        strategy, self._module = trainer.strategy, module
        if isinstance(plugin := strategy.precision_plugin, FullPrecision) and type(self) is ThroughputMonitor:
            plugin.on_gradient_norm = self._log_norm
        self._since = time.perf_counter()

    def _log_norm(self, norm: torch.Tensor) -> None:
        self._module.log(f"{PREFIX}grad_norm", norm, batch_size=1)

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, index: int) -> None:
        # By the batch's end, the scheduler has set the next step's.
        self._rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
        samples, tokens = samples_and_tokens(leaves := named_leaves({"batch": batch}))
        self._samples += samples
        self._tokens += tokens
        if self._peak_flops:
            shapes = [each.shape for each in leaves.values() if isinstance(each, torch.Tensor)]
            form = (Loops(trainer).is_accumulating, *shapes)
            self._batch.enter_context(self._counting_flops(form, trainer.strategy))

    @contextlib.contextmanager
    def _counting_flops(self, form: Hashable, strategy: Any) -> Iterator[None]:
        if form in self._known_flops or len(self._known_flops) == _MOST_FORMS:
            yield
        elif isinstance(strategy, DDPXStrategy) and strategy.root_device.type == "xla":
            in_graphs: dict[str, float] = {}
            with Changes() as changes:
                changes.set(strategy._running.stats, "flops", in_graphs)
                yield
            self._known_flops[form] = in_graphs.get("training step", 0)
        else:
            with flops.Counter() as counter:
                yield
            self._known_flops[form] = counter.total
        self._flops.append(self._known_flops.get(form, 0))

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        self._batch.close()
        if not Loops(trainer).will_write_step_metrics:
            return
        now = time.perf_counter()
        seconds, self._seconds, self._since = self._seconds + now - self._since, 0.0, now
        values = {f"lr_{index}" if index else "lr": float(rate) for index, rate in enumerate(self._rates)}
        counts = {"samples_per_second": self._samples, "tokens_per_second": self._tokens}
        values |= {name: count * trainer.world_size / seconds for name, count in counts.items() if count}
        if self._peak_flops and all(self._flops):
            values["mfu"] = sum(self._flops) / seconds / self._peak_flops
        self._samples, self._tokens, self._flops = 0, 0, []
        for name, value in values.items():
            module.log(PREFIX + name, torch.tensor(value, device="cpu"), batch_size=1)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._seconds += time.perf_counter() - self._since

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._since = time.perf_counter()

    def on_exception(self, *_: Any) -> None:
        self._batch.close()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._batch.close()  # A hook may end the epoch after a batch has started.


class _MonitorWithHook(ThroughputMonitor):
    """For runs that do not clip through ddpx's plugin. Under ZeRO, this hook costs whole gradients."""

    def on_before_optimizer_step(self, trainer: pl.Trainer, module: Any, optimizer: Any) -> None:
        if (norm := updates.gradient_norm(optimizer)) is not None:
            self._log_norm(norm)


def monitor_for(module: pl.LightningModule, strategy: Any, peak_flops: float | None) -> ThroughputMonitor:
    clips_by_plugin = isinstance(strategy, DDPXStrategy) and module.automatic_optimization
    return (ThroughputMonitor if clips_by_plugin else _MonitorWithHook)(peak_flops)
