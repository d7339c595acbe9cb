"""A source is where Python keeps a value. A guard checks that a source still holds what it held."""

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
    """The step does what a replay cannot repeat. The text completes "FILE:LINE ...", and gives a hint."""


class GuardFailure(Exception):
    """A call differs from the one that was recorded. The text says how."""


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


class SourceChanged(GuardFailure):
    def __init__(self, source: Source) -> None:
        super().__init__(f"{source.name} keeps changing")
        self.source = source


def same(one: Any, other: Any) -> bool:
    """Whether no code can tell the two apart, short of asking for a number's or a string's identity."""
    if one is other:
        return True
    if (cls := type(one)) is not type(other):
        return False
    if issubclass(cls, ByValue) or cls in (types.MethodType, types.BuiltinMethodType):
        return bool(one == other)
    if issubclass(cls, tuple):
        return len(one) == len(other) and (all(map(operator.is_, one, other)) or all(map(same, one, other)))
    if cls is slice:
        return same(one.__reduce__()[1], other.__reduce__()[1])
    if cls is not cpython.native_base(cls) or category_of(cls) is not Category.ATOM:
        return False
    if cls in (int, str, bytes):
        return one == other
    # -0.0 equals 0.0, and NaN does not equal itself.
    return repr(one) == repr(other) and (one == other or one != one)


Guard = tuple[Source, Any]


def holds(source: Source, expected: Any) -> bool:
    try:
        return same(source.get(), expected)
    except Exception:  # The step itself will meet this, at its own line.
        return False


class Guards:
    """Checks many guards at once. The loops run in C, and skip each dictionary that has not changed."""

    def __init__(self, guards: list[Guard]) -> None:
        by_dictionary: dict[int, list[Guard]] = {}
        for guard in guards:
            by_dictionary.setdefault(id(guard[0].dictionary), []).append(guard)
        self._unversioned: list[Guard] = []
        self._groups, self._versions = [], []
        for group in by_dictionary.values():
            dictionary = group[0][0].dictionary
            if dictionary is None or (version := cpython.version_of(dictionary)) is None:
                self._unversioned += group
            else:
                self._groups.append(group)
                self._versions.append(version)
        self._getters = [source.get for source, _ in self._unversioned]
        self._values = [value for _, value in self._unversioned]
        self._checked_at: list[int | None] = [None] * len(self._groups)
        self._failed: Guard | None = None

    @property
    def failed_on_a_container(self) -> bool:
        return self._failed is not None and category_of(type(self._failed[1])) is Category.CONTAINER

    def find_changed(self) -> Source | None:
        if self._failed is not None and not holds(*self._failed):
            return self._failed[0]
        versions = list(map(operator.attrgetter("value"), self._versions))
        changed = itertools.compress(self._groups, map(operator.ne, versions, self._checked_at))
        try:
            differ = map(operator.is_not, map(operator.call, self._getters), self._values)
            doubtful = list(itertools.compress(self._unversioned, differ))
        except Exception:
            doubtful = self._unversioned
        self._failed = next((each for each in itertools.chain(doubtful, *changed) if not holds(*each)), None)
        if self._failed is not None:
            return self._failed[0]
        self._checked_at = versions
        return None
