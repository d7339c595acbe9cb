"""`init_from` and `freeze`, for a task that may not have built its model yet."""

from collections.abc import Sequence

from lightning import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from ddpx import weights
from ddpx.cli.callbacks.hooks import add_to_hook


def prepare(task: LightningModule, init_from: str | None, freeze: Sequence[str] | None) -> None:
    """Load and freeze weights now, or right after `configure_model` if that builds the model."""

    def start() -> None:
        if init_from:
            weights.load(task, init_from)
        if freeze:
            weights.freeze(task, freeze)

    def start_once() -> None:
        hook.close()  # Later stages call `configure_model` again, and keep the trained weights.
        start()

    if (init_from or freeze) and is_overridden("configure_model", task):
        hook = add_to_hook(task, "configure_model", start_once)
    else:
        start()
