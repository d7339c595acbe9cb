"""Which of a Trainer's hooks may see gradients, and so what form those must have, and for how long."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.model_helpers import is_overridden

from ddpx.lightning.foresight import mentions
from ddpx.optim import updates

_AFTER_ZERO_GRAD = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
_MODULE_HOOKS_IN_THE_UPDATE = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
_BETWEEN_UPDATES = (
    *(
        name
        for name in sorted({*dir(pl.Callback), *dir(pl.LightningModule)})
        if name.startswith("on_") and name not in _AFTER_ZERO_GRAD
    ),
    *("training_step", "validation_step", "lr_scheduler_step", "state_dict", "teardown", "step", "get_lr"),
)
_WAYS_TO_A_GRADIENT = {
    *("grad", "_grad", "backward", "zero_grad", "grad_norm", "clip_gradients"),
    *("clip_grad_norm", "clip_grad_norm_", "clip_grad_value_"),
}
# Fewer bytes in fewer tensors cost nothing worth saving.
_FEW_BYTES, _FEW_TENSORS = 2**20, 64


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


def should_be_released(trainer: pl.Trainer) -> bool:
    """Whether nothing will read them between an update and the next `zero_grad`."""
    module = trainer.lightning_module
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    owners = [module, *_callbacks(trainer), *(config.scheduler for config in trainer.lr_scheduler_configs)]
    return (
        module.automatic_optimization
        and trainer.max_steps != 1
        and (len(trained) > _FEW_TENSORS or sum(parameter.nbytes for parameter in trained) > _FEW_BYTES)
        and all(map(updates.update_of, trainer.optimizers))
        and not is_overridden("optimizer_zero_grad", module, pl.LightningModule)
        and not mentions(owners, _BETWEEN_UPDATES, _WAYS_TO_A_GRADIENT, most_items=64)
    )
