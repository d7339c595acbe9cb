"""The ledger of all that ddpx changes in the process: each with a name, a reason, a span and an undo."""

import collections
import contextlib
import enum
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

__replay_scope__ = "trusted"

_MISSING = object()


class Span(enum.Enum):
    PROCESS = "the rest of the process"
    RUN = "a Trainer's run, or all that follows `ddpx.init()`"
    STEP = "the tracing of one step"


class Changes(contextlib.ExitStack):
    """Closing it undoes them in reverse. What other code has replaced since stays as that code left it."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return
            if before is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.callback(undo)

    def wrap(self, owner: Any, name: str, around: Callable[[Any], Any]) -> None:
        """Put `around(original)` in the original's place."""
        self.set(owner, name, around(getattr(owner, name)))

    def environ(self, **values: str) -> None:
        for name, value in values.items():
            self.callback(_put_back, name, os.environ.get(name))
            os.environ[name] = value


def _put_back(name: str, before: str | None) -> None:
    if before is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = before


@dataclass(eq=False)
class Patch:
    name: str
    span: Span
    reason: str
    change: Callable[..., None]
    # For state that torch keeps for each thread.
    per_thread: bool
    _holders: collections.Counter[int] = field(default_factory=collections.Counter)
    _made: dict[int, Changes] = field(default_factory=dict)
    _is_kept: bool = False

    @property
    def is_applied(self) -> bool:
        return bool(self._made)

    def applied(self, *arguments: Any) -> "_Hold":
        """Spans may nest or overlap: the first applies the patch, and the last to end undoes it."""
        return _Hold(self, threading.get_ident() if self.per_thread else 0, arguments)

    def keep(self, *arguments: Any) -> None:
        """Apply it until `undo`, unless it is kept already."""
        if not self._is_kept:
            self._hold(0, arguments)
            self._is_kept = True

    def undo(self) -> None:
        if self._is_kept:
            self._is_kept = False
            self._release(0)

    def _hold(self, key: int, arguments: tuple[Any, ...]) -> None:
        if key not in self._made:
            with Changes() as changes:
                self.change(changes, *arguments)
                self._made[key] = changes.pop_all()
        self._holders[key] += 1

    def _release(self, key: int) -> None:
        self._holders[key] -= 1
        if not self._holders[key]:
            self._made.pop(key).close()


@dataclass
class _Hold:
    """Not a generator, which would undo its patch on being collected while the interpreter shuts down."""

    patch: Patch
    key: int
    arguments: tuple[Any, ...]

    def __enter__(self) -> None:
        self.patch._hold(self.key, self.arguments)

    def __exit__(self, *_: Any) -> None:
        self.patch._release(self.key)


LEDGER: dict[str, Patch] = {}


def patch(
    name: str, span: Span, reason: str, *, per_thread: bool = False
) -> Callable[[Callable[..., None]], Patch]:
    """Enter a function in the ledger. It makes its changes through its first argument, a `Changes`."""

    def enter(change: Callable[..., None]) -> Patch:
        LEDGER[name] = Patch(name, span, reason, change, per_thread)
        return LEDGER[name]

    return enter
