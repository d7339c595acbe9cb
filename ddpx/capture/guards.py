"""Where Python keeps a value, and the check that many such sources hold what they held."""

import itertools
import operator
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from ddpx.capture import cpython
from ddpx.capture.natives import Category, category_of

MISSING: Any = object()


class Unsupported(Exception):
    """Why a trace cannot be replayed, and the hint. The text completes "FILE:LINE ..."."""


class ByValue:
    """`same` compares these with `==`."""

    __slots__ = ()


@dataclass(slots=True)
class Source(ByValue):
    # Equal in every trace that touches this source.
    key: Hashable
    name: str = field(compare=False)
    get: Callable[[], Any] = field(compare=False)
    put: Callable[[Any], None] | None = field(compare=False, default=None)
    # While this has not changed, neither has the value.
    dictionary: dict[Any, Any] | None = field(compare=False, default=None)


def same(one: Any, other: Any) -> bool:
    """Whether no code can tell the two apart, short of asking for a number's or a string's identity."""
    if one is other:
        return True
    if (cls := type(one)) is not type(other):
        return False
    if issubclass(cls, ByValue) or cls in (types.MethodType, types.BuiltinMethodType):
        return bool(one == other)
    if issubclass(cls, tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if cls is slice:
        return same(one.__reduce__()[1], other.__reduce__()[1])
    if cls is not cpython.native_base(cls) or category_of(cls) is not Category.ATOM:
        return False
    # -0.0 equals 0.0, and NaN does not equal itself.
    return (
        one == other
        if cls in (int, str, bytes)
        else repr(one) == repr(other) and (one == other or one != one)
    )


Guard = tuple[Source, Any]


def holds(source: Source, expected: Any) -> bool:
    try:
        return same(source.get(), expected)
    except Exception:  # The step itself will meet this, at its own line.
        return False


class Guards:
    """The loops run in C, and pass over every dictionary that has not changed."""

    def __init__(self, guards: list[Guard]) -> None:
        groups: dict[int, list[Guard]] = {}
        for guard in guards:
            groups.setdefault(id(guard[0].dictionary), []).append(guard)
        self._loose, self._groups = groups.pop(id(None), []), list(groups.values())
        self._getters, self._values = [source.get for source, _ in self._loose], [v for _, v in self._loose]
        self._versions = [cpython.version_of(group[0][0].dictionary) for group in self._groups]  # type: ignore[arg-type]
        self._checked_at: list[int | None] = [None] * len(self._groups)
        self._last_miss: Guard | None = None

    @property
    def missed_a_container(self) -> bool:
        return self._last_miss is not None and category_of(type(self._last_miss[1])) is Category.CONTAINER

    def miss(self) -> Source | None:
        """A source that has changed."""
        if self._last_miss is not None and not holds(*self._last_miss):
            return self._last_miss[0]
        versions = list(map(operator.attrgetter("value"), self._versions))
        changed = itertools.compress(self._groups, map(operator.ne, versions, self._checked_at))
        try:
            differ = map(operator.is_not, map(operator.call, self._getters), self._values)
            doubtful = list(itertools.compress(self._loose, differ))
        except Exception:
            doubtful = self._loose
        self._last_miss = next(
            (each for each in itertools.chain(doubtful, *changed) if not holds(*each)), None
        )
        if self._last_miss is not None:
            return self._last_miss[0]
        self._checked_at = versions
        return None
