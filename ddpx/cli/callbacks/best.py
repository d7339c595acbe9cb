"""Keep the weights that were best by the run's metric."""

import math
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ddpx import storage
from ddpx.checkpoint.finding import outline_of
from ddpx.checkpoint.reading import KEY, TornError
from ddpx.cli.callbacks.scored import ScoredWeights
from ddpx.cli.config.schema import Metric
from ddpx.cli.folder.resuming import set_aside


class BestCheckpoint(Callback):
    """`best.ckpt` holds weights alone, and its own score, since it may be newer than `last.ckpt`."""

    def __init__(self, folder: storage.Place, metric: Metric, scored: ScoredWeights) -> None:
        self._path, self._metric, self._scored = folder / "best.ckpt", metric, scored
        self._validated_step: int | None = None
        # On the first rank.
        self.best: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero or not self._path.exists():
            return
        try:
            found = outline_of(self._path).get(KEY, {}).get("best", {})
        except TornError:
            found = {}
        if trainer.ckpt_path and found.get("metric") == self._metric.model_dump():
            self.best = found
        else:
            set_aside(self._path, "This run cannot compare itself with")

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._validated_step = checkpoint.get(KEY, {}).get("validated_step")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validated_step = trainer.global_step
            self._keep_if_best(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._validated_step is None:  # Otherwise the value may be that of earlier weights.
            self._keep_if_best(trainer, module)

    def _keep_if_best(self, trainer: Trainer, module: LightningModule) -> None:
        score = float(trainer.callback_metrics.get(self._metric.name or "", math.nan))
        sign = 1 if self._metric.mode == "max" else -1
        is_best = math.isfinite(score) and (self.best is None or sign * score > sign * self.best["value"])
        if not trainer.strategy.broadcast(is_best):
            return
        self.best = {"metric": self._metric.model_dump(), "value": score, "step": trainer.global_step}
        self._scored.save(trainer, self._path, {"best": self.best})
