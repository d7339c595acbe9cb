"""The methods of `dict`, `list`, `set` and `deque`. Operators on them arrive as their special methods."""

import collections
from collections.abc import Sequence
from typing import Any

from ddpx.capture.guards import MISSING
from ddpx.capture.natives import Category, category_of
from ddpx.capture.observer.guard_builder import GuardBuilder

_LAZY = frozenset(["keys", "values", "items"])
_COPYING = frozenset(["copy", "__copy__", "__iter__", "__reversed__", "__add__", "__mul__", "__rmul__"])
_LOOKING_UP = frozenset(["__getitem__", "get", "__contains__", "pop", "setdefault"])
_ADDING = frozenset(["append", "extend", "__iadd__"])
# These move items about, and look into none.
_MOVING = frozenset(["appendleft", "extendleft", "popleft", "popitem", "clear", "reverse", "insert"])
_READING = frozenset(
    "index count __contains__ __eq__ __ne__ __repr__ __or__ __reduce__ __reduce_ex__ "  # noqa: SIM905
    "issubset issuperset isdisjoint union intersection difference".split()
)


class Containers:
    def __init__(self, guard: GuardBuilder) -> None:
        self._guard, self._memory = guard, guard.memory

    def call(self, name: str, holder: Any, args: Sequence[Any]) -> None:
        guard, memory = self._guard, self._memory
        guard.itself(holder)
        is_old, is_mapping = memory.ages.is_old(holder), issubclass(type(holder), dict)
        is_by_key = args and (name in _LOOKING_UP or name in ("__setitem__", "__delitem__"))
        if name in _LAZY:
            return
        if name == "__len__":
            if is_old:
                memory.read_length(holder)
        elif name in _COPYING:
            guard.shallow(holder)
            self._spread(args)
        elif is_by_key and (is_mapping or name != "__contains__"):
            guard.deep(args[0])
            if is_old:
                (self._by_key if is_mapping else self._by_index)(name, holder, args[0])
            if type(args[0]) is slice:
                self._spread(args[1:])
        elif name == "__contains__" and issubclass(type(holder), set):
            guard.deep(*args)
            if is_old:
                guard.identity(args[0])
                memory.read_member(holder, args[0])
        elif name in _ADDING:
            self._spread(() if name == "append" else args)
            if is_old:
                memory.append(holder)
        else:
            self._call_other(name, holder, args)
            if is_old and name not in _READING:
                memory.rewrite(holder)

    def _call_other(self, name: str, holder: Any, args: Sequence[Any]) -> None:
        if name in ("update", "__init__", "__ior__") and all(issubclass(type(each), dict) for each in args):
            self._spread(args)
        elif name in _MOVING or name == "pop":
            self._spread(args[:1] if name != "appendleft" else ())
        elif name in ("add", "discard", "move_to_end"):
            self._guard.deep(*args)
            if self._memory.ages.is_old(holder):
                self._guard.identity(args[0])
        else:
            self._guard.deep(holder, *args)

    def _spread(self, iterables: Sequence[Any]) -> None:
        for iterable in iterables:
            self._guard.shallow(iterable)

    def _by_key(self, name: str, holder: dict[Any, Any], key: Any) -> None:
        memory = self._memory
        self._guard.identity(key)
        if category_of(type(key)) is Category.OBJECT and type(key).__hash__ is not object.__hash__:
            memory.contents(holder)  # Its own `__eq__`, which is followed, picks the entry.
        is_there = dict.__contains__(holder, key)
        if name == "__setitem__":
            return memory.write_item(holder, key)
        memory.read_item(holder, key)
        if is_there and name in ("pop", "__delitem__"):
            memory.rewrite(holder)
        elif not is_there and name == "setdefault":
            memory.write_item(holder, key)
        elif not is_there and name == "__getitem__" and issubclass(type(holder), collections.defaultdict):
            factory = memory.field(holder, vars(collections.defaultdict)["default_factory"])
            memory.read(factory)
            if factory.get() not in (None, MISSING):
                self._guard.deep(factory.get())
                memory.write_item(holder, key)
        return None

    def _by_index(self, name: str, holder: Any, index: Any) -> None:
        memory, base = self._memory, collections.deque if isinstance(holder, collections.deque) else list
        if name != "__getitem__" and (name != "__setitem__" or type(index) is not int):
            memory.rewrite(holder)
        elif type(index) is not int:
            memory.contents(holder)
        else:
            length = base.__len__(holder)  # type: ignore[attr-defined]
            if not 0 <= index < length or name == "__setitem__":
                memory.read_length(holder)
            if -length <= index < length:
                (memory.read_item if name == "__getitem__" else memory.write_item)(holder, index % length)
