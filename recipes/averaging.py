"""An exponential moving average (EMA) of a model's weights."""

from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging


class MovingAverage(WeightAveraging):
    """Lightning's callback validates and saves the average. This updates it, on the model's device.

    `EMAWeightAveraging` would copy all weights to the host at each step. Its decay is also constant, so a
    short run would end near the untrained head that it began with.
    """

    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = decay

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._average_model is not None
        self._average_model.module.to(pl_module.device)

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        assert self._average_model is not None
        if (step := trainer.global_step) == self._latest_update_step:  # Gradients are accumulating.
            return
        self._latest_update_step = step
        averages, weights = (
            [*each.parameters(), *each.buffers()] for each in (self._average_model.module, pl_module)
        )
        share = 1 - min(self.decay, step / (step + 9))
        for average, weight in zip(averages, weights, strict=True):
            if average.is_floating_point():
                average.lerp_(weight.to(average.dtype), share)
            else:
                average.copy_(weight)
