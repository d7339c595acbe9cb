"""Keep hold of the weights that validation scored, which a callback may have swapped in for the purpose."""

import copy
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ddpx import storage
from ddpx.checkpoint import writing
from ddpx.checkpoint.reading import KEY
from ddpx.cli.callbacks.hooks import add_to_hook
from ddpx.cli.folder.resuming import set_aside
from ddpx.patches import Changes
from ddpx.weights.values import copied_state, digests

# The hooks in which weights can be put in for validation, or for good.
_BEFORE_SCORING = (
    *("on_validation_model_zero_grad", "on_validation_model_eval"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start"),
)
_AFTER_TRAINING = "on_train_end"
# The one that runs between the last batch of a validation and its score.
_AFTER_SCORING = "on_validation_epoch_end"
# Modules whose hooks change no weights.
_WATCHERS = (
    "ddpx.",
    *(f"lightning.pytorch.callbacks.{each}" for each in ("timer", "progress.", "model_checkpoint")),
)


class ScoredWeights(Callback):
    """Copies the weights at validation if a hook could swap them. It must precede the user's callbacks."""

    def __init__(self, folder: storage.Place, record: Callable[[], dict[str, Any]]) -> None:
        self._final, self._record = folder / "final.ckpt", record
        self._state: dict[str, Any] | None = None
        self._in_last_checkpoint: dict[str, str] | None = None
        self._may_differ_from_last = False
        # Whether the end of training gave the model weights that no validation has seen.
        self.are_new = False

    @staticmethod
    def _is_hooked(trainer: Trainer, *hooks: str) -> bool:
        """Whether any of these hooks runs code that could change the weights."""
        callbacks: Any = trainer.callbacks  # type: ignore[attr-defined]
        owners = [*((Callback, each) for each in callbacks), (LightningModule, trainer.lightning_module)]
        return any(
            is_overridden(hook, owner, kind)
            and not getattr(getattr(owner, hook), "__module__", "").startswith(_WATCHERS)
            for hook in hooks
            for kind, owner in owners
            if hasattr(kind, hook)
        )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._may_differ_from_last = self._is_hooked(trainer, *_BEFORE_SCORING, _AFTER_TRAINING)
        if trainer.is_global_zero and self._final.exists():
            if trainer.ckpt_path:
                writing.remove(self._final)
            else:
                set_aside(self._final, "This run does not go on from")

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        is_needed = self._may_differ_from_last or self._is_hooked(trainer, _AFTER_SCORING)
        self._state = None
        if is_needed and not trainer.sanity_checking:
            self._state = copied_state(module, trainer.is_global_zero)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._may_differ_from_last:
            self._state = None

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._state = None

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._is_hooked(trainer, _AFTER_TRAINING):
            return
        before = self._digests(trainer, module.state_dict())

        def after_all_hooks() -> None:
            changes.close()
            now = self._digests(trainer, module.state_dict())
            is_new = now != before and (self._state is None or now != self._digests(trainer, self._state))
            if trainer.strategy.broadcast(is_new):
                self.are_new, self._state = True, copied_state(module, trainer.is_global_zero)

        changes = add_to_hook(module, "on_train_end", after_all_hooks)

    @staticmethod
    def _digests(trainer: Trainer, state: dict[str, Any]) -> dict[str, str]:
        """The first rank decides, by its own parts."""
        return digests(state) if trainer.is_global_zero else {}

    def recording_saved_weights(self, trainer: Trainer) -> Changes:
        """Around a save of `last.ckpt`, to remember which weights the callbacks put in it."""

        def note(checkpoint: dict[str, Any]) -> None:
            self._in_last_checkpoint = self._digests(trainer, checkpoint["state_dict"])

        if not self._may_differ_from_last:
            return Changes()
        return add_to_hook(trainer.lightning_module, "on_save_checkpoint", note, first=True)

    def save(self, trainer: Trainer, path: storage.Place, section: dict[str, Any]) -> None:
        """A checkpoint of these weights alone, with `section` in ddpx's own."""

        def complete(checkpoint: dict[str, Any]) -> None:
            """Lightning calls no callback for such a checkpoint."""
            checkpoint[KEY] = self._record() | section
            if self._state is not None:
                checkpoint["state_dict"] = copy.copy(self._state)

        with add_to_hook(trainer.lightning_module, "on_save_checkpoint", complete, first=True):
            trainer.save_checkpoint(str(path), weights_only=True)

    def save_final(self, trainer: Trainer) -> None:
        """Write `final.ckpt`, if `last.ckpt` holds other weights than the run's last validation scored."""
        if not self._may_differ_from_last or self._state is None:
            return
        if trainer.strategy.broadcast(self._digests(trainer, self._state) != self._in_last_checkpoint):
            self.save(trainer, self._final, {})
