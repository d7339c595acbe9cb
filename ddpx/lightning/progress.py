"""Notice when a step looks at the Trainer's progress, which a replay would freeze."""

import functools
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl

from ddpx import trace
from ddpx.lightning import internals
from ddpx.patches import Changes, Span, patch

_OPERATIONS = "eq ne lt le gt ge bool hash index int float neg abs str repr format"
_ARITHMETIC = "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift"


class BatchIndex(int):
    """A `batch_idx` that keeps the step from being replayed if the user's code does anything with it."""

    def __reduce__(self) -> Any:
        return int, (int.__int__(self),)


def _noticing(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        if not internals.called_by_lightning():
            trace.prevent_replay("uses batch_idx")
        return operation(*args)

    return method


for _name in (*_OPERATIONS.split(), *(side + name for name in _ARITHMETIC.split() for side in ("", "r"))):
    setattr(
        BatchIndex, f"__{_name}__", _noticing(getattr(int, "__repr__" if _name == "str" else f"__{_name}__"))
    )


def _watched(name: str, original: Any) -> property:
    def read(trainer: pl.Trainer) -> Any:
        if trace.current() is not None and not internals.called_by_lightning():
            if name == "global_step":
                trace.prevent_replay("uses global_step")
            else:
                trace.guard(f"trainer.{name}", functools.partial(original.fget, trainer))
        return original.fget(trainer)

    return property(read, original.fset, doc=original.__doc__)


@patch("The Trainer's progress, under replay", Span.RUN, "A replay would freeze what a step read of it")
def watched_trainers(changes: Changes) -> None:
    for name in ("global_step", "current_epoch", "is_last_batch", "sanity_checking"):
        changes.wrap(pl.Trainer, name, functools.partial(_watched, name))
