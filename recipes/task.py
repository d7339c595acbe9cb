"""What the shipped tasks share: a model, and an optimizer and schedule that the config chooses."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpx.errors import DDPXError

from .data import RecipeData


class Task(LightningModule):
    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module],
        optimizer: Callable[..., Optimizer],
        scheduler: partial[LRScheduler] | None = None,
        free_gradients: bool = False,
    ) -> None:
        """With `free_gradients`, none are kept after an update, which saves a copy of the model in memory."""
        super().__init__()
        # A function that makes the model is left for a subclass's `configure_model`.
        self.model: Any = model if isinstance(model, nn.Module) else None
        self._make_model: Any = None if isinstance(model, nn.Module) else model
        self._frees_gradients = free_gradients
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        # For a progress bar over a stream, whose length Lightning does not know.
        self.planned_steps: int | None = None

    def configure_optimizers(self) -> Any:
        optimizer = self._make_optimizer(self.parameters())
        if self._frees_gradients:
            optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
        if self._make_scheduler is None:
            return optimizer
        length = {}
        # Only a schedule that leaves `total_steps` null asks for the run's length.
        if self._make_scheduler.keywords.get("total_steps", 0) is None:
            length["total_steps"] = self.planned_steps = self._run_length()
        scheduler = self._make_scheduler(optimizer, **length)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _run_length(self) -> int:
        trainer = self.trainer
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, RecipeData):
            return max(1, int(trainer.estimated_stepping_batches))
        # Lightning's estimate starts the loader before a checkpoint is restored, which loses its place.
        batches = None if trainer.max_epochs in (None, -1) else data.batches_an_epoch()
        if batches is None:
            if trainer.max_steps == -1:
                raise DDPXError(
                    "The schedule needs the run's length, which is not known in advance. "
                    "Set trainer.max_steps or scheduler.total_steps."
                )
            return trainer.max_steps
        limit = trainer.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        steps = max(1, math.ceil(batches / trainer.accumulate_grad_batches) * (trainer.max_epochs or 1))
        return steps if trainer.max_steps == -1 else min(steps, trainer.max_steps)

    def log_mean(self, name: str, value: Tensor, samples: int, prog_bar: bool = False) -> None:
        """Log a batch's mean so that the epoch's figure is the mean over all samples of all replicas."""
        self.log(
            name, value, on_step=False, on_epoch=True, sync_dist=True, batch_size=samples, prog_bar=prog_bar
        )
