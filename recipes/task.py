"""What the shipped tasks share: a model, and an optimizer and schedule that the config chooses."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Task(LightningModule):
    def __init__(
        self, model: nn.Module, optimizer: Callable[..., Optimizer], scheduler: partial[LRScheduler] | None
    ) -> None:
        super().__init__()
        self.model = model
        self._make_optimizer, self._make_scheduler = optimizer, scheduler

    def configure_optimizers(self) -> Any:
        optimizer = self._make_optimizer(self.parameters())
        if self._make_scheduler is None:
            return optimizer
        length = {}
        # Only a schedule that leaves `total_steps` null asks for the run's length.
        if self._make_scheduler.keywords.get("total_steps", 0) is None:
            length["total_steps"] = max(1, int(self.trainer.estimated_stepping_batches))
        scheduler = self._make_scheduler(optimizer, **length)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def log_mean(self, name: str, value: Tensor, samples: int, prog_bar: bool = False) -> None:
        """Log a batch's mean so that the epoch's figure is the mean over all samples of all replicas."""
        self.log(
            name, value, on_step=False, on_epoch=True, sync_dist=True, batch_size=samples, prog_bar=prog_bar
        )
