"""Which of a Trainer's hooks may see gradients before the update, which must then be whole on every rank."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.model_helpers import is_overridden

_AFTER_ZERO_GRAD = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
_MODULE_HOOKS_IN_THE_UPDATE = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)


def _callbacks(trainer: Any) -> list[pl.Callback]:
    return trainer.callbacks


def are_seen_in_the_step(trainer: pl.Trainer) -> bool:
    """Whether the user's code runs between the backward pass and the update."""
    module = trainer.lightning_module
    return (
        not module.automatic_optimization
        or any(is_overridden(hook, module, pl.LightningModule) for hook in _MODULE_HOOKS_IN_THE_UPDATE)
        or any(
            is_overridden(hook, callback, pl.Callback)
            for callback in _callbacks(trainer)
            for hook in ("on_before_zero_grad", *_AFTER_ZERO_GRAD)
        )
    )
