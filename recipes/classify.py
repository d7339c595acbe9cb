"""Image classification."""

from collections.abc import Callable
from functools import partial

import torch
from lightning import Callback
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .averaging import MovingAverage
from .data import ImageSpec
from .task import Task


class Classify(Task):
    """Takes uint8 images and normalizes them on the device: a quarter of float32's bytes cross to it."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: nn.Module,
        spec: ImageSpec,
        optimizer: Callable[..., Optimizer],
        scheduler: partial[LRScheduler] | None = None,
        label_smoothing: float = 0.0,
        ema_decay: float | None = None,
    ) -> None:
        super().__init__(model, optimizer, scheduler)
        self.label_smoothing, self.ema_decay = label_smoothing, ema_decay
        mean, std = getattr(model, "normalization", (spec.mean, spec.std))  # A pretrained model has its own.
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(-1, 1, 1))

    def configure_callbacks(self) -> list[Callback]:
        return [MovingAverage(self.ema_decay)] if self.ema_decay else []

    def forward(self, images: Tensor) -> Tensor:
        output = self.model((images.to(self.mean.dtype) - self.mean) / self.std)
        return (output if isinstance(output, Tensor) else output.logits).float()

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        loss = functional.cross_entropy(self(images), labels, label_smoothing=self.label_smoothing)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluate("val", *batch)

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluate("test", *batch)

    def predict_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[str, Tensor]:
        probability, prediction = self(batch[0]).softmax(1).max(1)
        return {"prediction": prediction, "probability": probability, "label": batch[1]}

    def _evaluate(self, split: str, images: Tensor, labels: Tensor) -> None:
        logits, samples = self(images), len(labels)
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        self.log_mean(f"{split}/loss", functional.cross_entropy(logits, labels), samples)
        self.log_mean(f"{split}/accuracy", hits[:, 0].float().mean(), samples, prog_bar=split == "val")
        self.log_mean(f"{split}/top5", hits.any(dim=1).float().mean(), samples)
