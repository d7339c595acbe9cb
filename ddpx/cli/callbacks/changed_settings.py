"""A checkpoint holds settings too, such as the rate. On resuming, those that the config has changed win."""

import json
import sys
import warnings
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from ddpx.checkpoint.reading import KEY
from ddpx.cli.config.overrides import flattened
from ddpx.cli.config.schema import Config
from ddpx.errors import DDPXError
from ddpx.storage import secrets

# What these sections set up is partly state, which is the point of resuming.
_WITH_STATE = ("seed", "model", "task", "data", "callbacks", "freeze", "init_from")
_WITH_SETTINGS = ("optimizer", "scheduler", "lr_batch_size")
_SHAPING_A_SCHEDULE = (*_WITH_SETTINGS, "task", "trainer", "data")
# Each needs state of its own from the first step.
_FIXED_FOR_A_RUN = ("class", "amsgrad", "centered")


def recorded(config: Config) -> dict[str, Any]:
    """The config by dotted keys, in a form that does not depend on its secrets."""
    return flattened(secrets.unnumbered(config.model_dump()))


def _plain(value: Any) -> Any:
    """The value after a round trip through JSON, with None for what JSON cannot hold."""
    numbers = lambda item: item.tolist() if hasattr(item, "tolist") else None  # noqa: E731
    return json.loads(json.dumps(value, default=numbers, skipkeys=True))


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in new | old if old.get(key) != new.get(key)]


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _as_built(trainer: Trainer) -> dict[str, Any]:
    groups = [
        _settings(group) | {"class": type(optimizer).__name__}
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
    ]
    schedulers = [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs]
    return _plain({"groups": groups, "schedulers": schedulers})


class ChangedSettings(Callback):
    """Compares settings as built, now and in the earlier run, since training changes some by itself."""

    def __init__(self, config: Config, callbacks: dict[str, Callback]) -> None:
        self._callbacks = callbacks
        self._now: dict[str, Any] = {"config": _plain(recorded(config))}
        self._checkpoint: dict[str, Any] | None = None
        self._before: dict[str, Any] = {}
        self._changed: list[str] = []

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[KEY] = self.record()

    def record(self) -> dict[str, Any]:
        return {"settings": json.dumps(self._now)}

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._checkpoint, self._before = checkpoint, json.loads(checkpoint.get(KEY, {}).get("settings", "{}"))
        self._before = secrets.unnumbered(secrets.hidden_settings(self._before))  # Old runs saved secrets.
        self._changed = _differing(self._before.get("config", self._now["config"]), self._now["config"])
        for name, callback in self._callbacks.items():
            saved = checkpoint.get("callbacks", {}).get(callback.state_key, {})
            for key, value in callback.state_dict().items():
                if f"callbacks.{name}.{key}" in self._changed:
                    saved[key] = value

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """The optimizers are now as the config builds them, and Lightning is about to load their state."""
        self._now |= _as_built(trainer)
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None:
            return
        saved = [group for state in checkpoint.get("optimizer_states", []) for group in state["param_groups"]]
        if self._before and len(self._before["groups"]) != len(self._now["groups"]):
            return  # Lightning or the strategy refuses it.
        if self._before:
            self._apply_changes(trainer, checkpoint, saved)
            self._tell(
                trainer, "Changed since the checkpoint, and now in force", self._described(_WITH_SETTINGS)
            )
            self._tell(
                trainer,
                "Changed since the checkpoint, whose weights, generators and place in the data still hold",
                self._described(_WITH_STATE),
            )
        else:
            kept = [
                f"optimizer.{key}={old.get(f'initial_{key}', old[key])}"
                for old, new in zip(_plain(saved), self._now["groups"], strict=False)
                for key in new.keys() & old.keys()
                if f"optimizer.{key}" in self._now["config"]
                and old.get(f"initial_{key}", old[key]) != new.get(f"initial_{key}", new[key])
            ]
            self._tell(
                trainer, "This checkpoint does not record its config, so its own values stay in force", kept
            )

    def _apply_changes(
        self, trainer: Trainer, checkpoint: dict[str, Any], saved: list[dict[str, Any]]
    ) -> None:
        before, now = self._before, self._now
        changes = [_differing(*pair) for pair in zip(before["groups"], now["groups"], strict=True)]
        for keys, old, new in zip(changes, before["groups"], now["groups"], strict=True):
            if fixed := [key for key in _FIXED_FOR_A_RUN if key in keys]:
                name = "_target_" if fixed[0] == "class" else fixed[0]
                raise DDPXError(
                    f"optimizer.{name} is {new.get(fixed[0])}, but the checkpoint's optimizer state is for "
                    f"{old.get(fixed[0])}. It cannot change in the middle of a run."
                )
        is_changed = any(changes) or before["schedulers"] != now["schedulers"]
        if len(saved) != len(changes):  # Training added groups, as fine-tuning does.
            if named := self._described(_WITH_SETTINGS) or (
                is_changed and self._described(_SHAPING_A_SCHEDULE)
            ):
                raise DDPXError(
                    f"{', '.join(named)} cannot apply to the parameter groups that were added during the run."
                )
            return
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        # A function's settings are in no state.
        may_differ = self._described(_SHAPING_A_SCHEDULE) and any(
            isinstance(each, LambdaLR) for each in schedulers
        )
        is_rescheduled = (is_changed or bool(may_differ)) and self._reschedule(trainer, checkpoint)
        built = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        for old, new, at_start, keys in zip(saved, built, now["groups"], changes, strict=True):
            driven = ["lr", *_differing(at_start, _plain(_settings(new)))] if is_rescheduled else []
            old.update({key: value for key, value in _settings(new).items() if key in (*keys, *driven)})

    def _reschedule(self, trainer: Trainer, checkpoint: dict[str, Any]) -> bool:
        """Bring each new schedule to the checkpoint's step. Return whether that set the rate."""
        states, sets_the_rate = [], len(self._before["schedulers"]) > len(trainer.lr_scheduler_configs)
        for index, config in enumerate(trainer.lr_scheduler_configs):
            scheduler: Any = config.scheduler
            saved = dict(enumerate(checkpoint["lr_schedulers"])).get(index, {})
            if isinstance(scheduler, ReduceLROnPlateau):  # Its course depends on past losses.
                history = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
                states.append(scheduler.state_dict() | {key: saved[key] for key in history if key in saved})
                continue
            taken = checkpoint["global_step" if config.interval == "step" else "epoch"] // config.frequency
            try:
                with warnings.catch_warnings(action="ignore"):  # Of steps with no optimizer step between.
                    for _ in range(saved.get("last_epoch", taken)):
                        scheduler.step()
            except (TypeError, ValueError) as error:
                changed = ", ".join(self._described(_SHAPING_A_SCHEDULE))
                raise DDPXError(
                    f"{changed} changes the schedule, and {type(scheduler).__name__} cannot be brought to "
                    f"the checkpoint's step: {error}"
                ) from error
            states.append(scheduler.state_dict())
            sets_the_rate = True
        checkpoint["lr_schedulers"] = states
        return sets_the_rate

    def _described(self, sections: tuple[str, ...]) -> list[str]:
        old, new = self._before["config"], self._now["config"]
        keys = [key for key in self._changed if key.partition(".")[0] in sections]
        return [f"{key}={new.get(key)} (was {old.get(key)})" for key in keys]

    @staticmethod
    def _tell(trainer: Trainer, what: str, settings: list[str]) -> None:
        if settings and trainer.is_global_zero:
            print(f"{what}: {', '.join(dict.fromkeys(settings))}.", file=sys.stderr)
