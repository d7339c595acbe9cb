"""How every benchmark watches a Trainer: a callback that counts steps, and a logger that keeps losses."""

from collections.abc import Callable, Mapping
from typing import Any

import lightning
from lightning.pytorch.loggers import Logger

LOG_EVERY = 10
TRAINER_OPTIONS: dict[str, Any] = {
    "log_every_n_steps": LOG_EVERY,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "use_distributed_sampler": False,
}


class Clock(lightning.Callback):
    """Calls `after` with the number of updates so far, at the start and after each batch."""

    def __init__(self, after: Callable[[int], None]) -> None:
        self._after = after

    def on_train_start(self, *_: Any) -> None:
        self._after(0)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        self._after(trainer.global_step)


class Losses(Logger):
    name, version = "losses", 0

    def __init__(self, by_step: dict[int, float]) -> None:
        self._by_step = by_step

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "loss" in metrics and step is not None:
            self._by_step[step + 1] = float(metrics["loss"])

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass
