"""`init_from` and `freeze`, for a task that may not have built its model yet."""

from collections.abc import Sequence

from lightning import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from ddpx import weights


def prepare(task: LightningModule, init_from: str | None, freeze: Sequence[str] | None) -> None:
    """Now, or for a task that builds its model in `configure_model`, right after that."""

    def start() -> None:
        if init_from:
            weights.load(task, init_from)
        if freeze:
            weights.freeze(task, freeze)

    if not (init_from or freeze) or not is_overridden("configure_model", task):
        return start()
    build = task.configure_model

    def build_and_start() -> None:
        del task.configure_model  # Later stages call it again, and keep the trained weights.
        build()
        start()

    task.configure_model = build_and_start  # type: ignore[method-assign]
    return None
