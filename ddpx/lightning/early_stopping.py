"""Keep a run that `EarlyStopping` ended from training on when it is resumed.

A checkpoint records the scores that led to the stop. The resumed run's callbacks judge them again, so it
stays stopped exactly if an unbroken run with its settings, such as a higher `patience`, would have stopped.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor

from ddpx.lightning.internals import Loops
from ddpx.lightning.position import names_of


class EarlyStops:
    def __init__(self, loops: Loops) -> None:
        self._trainer = loops.trainer
        named = names_of(loops.trainer).items()
        self._callbacks = {name: each for name, each in named if isinstance(each, EarlyStopping)}
        # Lightning replaces it with the checkpoint's.
        self._given_patience = {name: each.patience for name, each in self._callbacks.items()}
        # By callback, its state before its latest check and that check's score. While `min_epochs` delays a
        # stop, later scores are added.
        self._checks: dict[str, tuple[dict[str, Any], list[Tensor]]] = {}
        for name, callback in self._callbacks.items():
            loops.wrap(callback, "_evaluate_stopping_criteria", functools.partial(self._record_check, name))

    def _record_check(self, name: str, check: Callable[[Tensor], Any], score: Tensor) -> Any:
        if self._trainer.should_stop and name in self._checks:
            before, scores = self._checks[name]
        else:
            before, scores = copy.deepcopy(self._callbacks[name].state_dict()), []
        self._checks[name] = before, [*scores, score.detach().clone()]
        return check(score)

    @property
    def may_be_stopping(self) -> bool:
        return self._trainer.should_stop and bool(self._checks)

    def state(self) -> dict[str, Any]:
        return {
            "early_stopping": {name: each.state_dict() for name, each in self._callbacks.items()},
            "given_patience": self._given_patience,
            "stop_checks": dict(self._checks) if self.may_be_stopping else {},
        }

    def restore(self, saved: dict[str, Any]) -> bool:
        """Load the callbacks' state, and return whether any of them ends the run."""
        verdicts = [self._restore_one(name, saved) for name in self._callbacks]
        return any(verdicts)

    def _restore_one(self, name: str, saved: dict[str, Any]) -> bool:
        callback, patience = self._callbacks[name], self._given_patience[name]
        is_changed = saved.get("given_patience", {}).get(name) != patience

        def load(state: dict[str, Any]) -> None:
            callback.load_state_dict(copy.deepcopy(state) | ({"patience": patience} if is_changed else {}))

        load(latest := saved.get("early_stopping", {}).get(name) or callback.state_dict())
        if "stop_checks" not in saved:  # Another strategy or an earlier release wrote the checkpoint.
            return callback.wait_count >= max(callback.patience, 1)
        if name not in saved["stop_checks"]:
            return False
        before, scores = saved["stop_checks"][name]
        load(before)
        verdicts = [callback._evaluate_stopping_criteria(score)[0] for score in scores]
        self._checks[name] = before, scores
        if any(verdicts):
            load(latest)  # It also says when and why.
        return any(verdicts)
