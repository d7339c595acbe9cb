"""The places that one trace read and wrote, in objects that were there before it."""

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from ddpx.backends.xla.observer import cpython, structures
from ddpx.backends.xla.observer.ages import Ages
from ddpx.backends.xla.observer.arguments import tensor_kind
from ddpx.backends.xla.observer.numbers import Numbers
from ddpx.backends.xla.observer.places import MISSING, Guard, Obstacle, Place, same

MOST_ITEMS = 100_000
GRADIENT = "a gradient"
_KEYS, _LENGTH = object(), object()


class Source(NamedTuple):
    """Where a replay finds a device tensor. It may be another one each time, if it is of the same kind."""

    place: Place
    # What `Memory.before` says of the tensor that was there.
    before: Any
    kind: Any


class Earlier:
    """A value that a place held. A tensor is held weakly, since each live one is an output of the graph."""

    __slots__ = ("_is_weak", "_value")

    def __init__(self, value: Any) -> None:
        self._is_weak = is_device_tensor(value)
        self._value = weakref.ref(value) if self._is_weak else value

    def is_still(self, value: Any) -> bool:
        return (
            any(each is self._value for each in weakref.getweakrefs(value))
            if self._is_weak
            else same(value, self._value)
        )


def is_device_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.is_xla


def _refuse_a_wrapper(tensor: torch.Tensor) -> None:
    if type(tensor) is not torch.Tensor and not torch._is_functional_tensor(tensor):
        raise Obstacle(f"uses a {type(tensor).__name__}, which wraps other tensors. Use those instead")


def _put_entry(holder: Any, key: Any, value: Any) -> None:
    cpython.native_base(type(holder)).__setitem__(holder, key, value)


def _keys(holder: Any) -> tuple[Any, ...]:
    return tuple(structures.members(holder))


def fixed(value: Any, name: str) -> Place:
    return Place(("fixed", id(value)), name, functools.partial(operator.getitem, (value,), 0))


class Memory:
    def __init__(
        self, numbers: Numbers, twins: dict[Hashable, Any], before: Callable[[torch.Tensor], Any]
    ) -> None:
        """`before` describes a device tensor as it was before the step, or gives None for a new one."""
        self.ages, self.numbers, self.before, self._twins = Ages(), numbers, before, twins
        self.guards: list[Guard] = []
        self.sources: list[Source] = []
        # The first source of each tensor, by the identity of its `before`.
        self.source_of: dict[int, Source] = {}
        self.argument_containers: dict[int, Place] = {}
        self.on_hooks: Callable[[Any], None] = self.contents
        self.on_first_read: Callable[[Place], None] = lambda place: None
        self.seen: dict[Any, tuple[Place, Earlier]] = {}
        self._written: dict[Any, Place] = {}
        self._read_whole: set[int] = set()
        self._written_holders: set[int] = set()
        self._rewritten: dict[int, Any] = {}
        self._appended: dict[int, tuple[Any, int]] = {}
        self._classes: dict[int, type] = {}

    # Places

    def read(self, place: Place, value: Any = MISSING) -> None:
        if place.key in self.seen or place.key in self._written:
            return
        value = place.get() if value is MISSING else value
        self.seen[place.key] = place, Earlier(value)
        self.on_first_read(place)
        if value is self._twins.get(place.key, _KEYS):
            self.numbers.follow(value, place)
        elif is_device_tensor(value):
            self._read_tensor(place, value)
        elif (argument := self.argument_containers.get(id(value))) is not None:
            self.guards.append((Place(place.key, place.name, lambda: place.get() is argument.get()), True))
        else:
            self.guards.append((place, value))
            if issubclass(type(value), dict):
                self.ages.make_old(value)

    def write(self, place: Place) -> None:
        self._written.setdefault(place.key, place)

    def field(self, owner: Any, descriptor: Any) -> Place:
        """A slot, a cell's contents, or another attribute that C code keeps."""

        def get() -> Any:
            try:
                return descriptor.__get__(owner)
            except (AttributeError, ValueError):
                return MISSING

        name, put = descriptor.__name__, functools.partial(descriptor.__set__, owner)
        return Place((id(owner), name), "a variable" if name == "cell_contents" else f"`{name}`", get, put)

    # Tensors

    def _read_tensor(self, place: Place, tensor: torch.Tensor) -> None:
        if type(tensor) is torch.Tensor and not tensor.requires_grad:
            self._add_source(place, tensor)
        else:
            self.guards.append((place, tensor))
            self.pin(tensor)

    def _add_source(self, place: Place, tensor: torch.Tensor) -> None:
        if (before := self.before(tensor)) is None:
            raise Obstacle(f"finds a new tensor in {place.name}, which code out of ddpx's sight put there")
        self.sources.append(source := Source(place, before, tensor_kind(tensor)))
        self.source_of.setdefault(id(before), source)

    def use_tensor(self, tensor: torch.Tensor) -> Source | None:
        """None for a new one."""
        _refuse_a_wrapper(tensor)
        if (before := self.before(tensor)) is not None and id(before) not in self.source_of:
            self.pin(tensor)
        return self.source_of.get(id(before))

    def pin(self, tensor: torch.Tensor) -> None:
        """Replay with this very tensor only."""
        _refuse_a_wrapper(tensor)
        if ("fixed", id(tensor)) in self.seen or self.before(tensor) is None:
            return
        place = fixed(tensor, "a tensor")
        self.seen[place.key] = place, Earlier(tensor)
        self._add_source(place, tensor)
        if not tensor.is_leaf:
            raise Obstacle("uses a tensor with an autograd history from before the step. Detach it")
        if tensor.requires_grad or type(tensor) is not torch.Tensor:
            self.read(gradient := self.gradient(tensor))
            self.write(gradient)
            self._read_hooks(tensor)

    def use_wrapper(self, tensor: torch.Tensor) -> None:
        """It declares its values itself."""
        if (id(tensor), "kind") not in self.seen and self.ages.is_old(tensor):
            self.read(Place((id(tensor), "kind"), "a tensor", functools.partial(tensor_kind, tensor)))
            self._read_hooks(tensor)

    def _read_hooks(self, tensor: torch.Tensor) -> None:
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            get = functools.partial(getattr, tensor, name)
            self.read(Place((id(tensor), name), "a tensor's hooks", get))
            if get() is not None:
                self.on_hooks(get())

    def gradient(self, tensor: torch.Tensor) -> Place:
        get, put = (functools.partial(access, tensor, "grad") for access in (getattr, setattr))
        return Place((id(tensor), "grad"), GRADIENT, get, put)

    # Containers

    def dictionary_of(self, cls: type) -> dict[str, Any]:
        self._classes[id(dictionary := cpython.dictionary_of(cls))] = cls
        self.ages.make_old(dictionary)
        return dictionary

    def _item(self, holder: Any, key: Any) -> Place:
        name, put = f"`{key}`" if type(key) is str else "an item", functools.partial(_put_entry, holder, key)
        if not issubclass(type(holder), dict):
            get = cpython.native_base(type(holder)).__getitem__
            return Place((id(holder), key), name, functools.partial(get, holder, key), put)
        if (cls := self._classes.get(id(holder))) is not None:
            put = functools.partial(type.__setattr__, cls, key)
        return Place((id(holder), key), name, functools.partial(dict.get, holder, key, MISSING), put, holder)

    def read_item(self, holder: Any, key: Any) -> None:
        """An entry of a dictionary, there or not, or an item of a list by its index from the start."""
        if (id(holder), key) not in self.seen and self._is_as_found(holder):
            self.read(self._item(holder, key))

    def write_item(self, holder: Any, key: Any) -> None:
        if self._is_as_found(holder):
            self._written_holders.add(id(holder))
            self.write(self._item(holder, key))

    def read_member(self, holder: set[Any], member: Any) -> None:
        if self._is_as_found(holder):
            get = functools.partial(set.__contains__, holder, member)
            self.read(Place((id(holder), member), "the members of a set", get))

    def read_length(self, holder: Any) -> None:
        if issubclass(type(holder), dict) and id(holder) in self._written_holders:
            self.read_keys(holder)  # Whether a write added to it depends on them.
        elif (id(holder), _LENGTH) not in self.seen and self._is_as_found(holder):
            self.read(self._length(holder))

    def _length(self, holder: Any) -> Place:
        get = functools.partial(cpython.native_base(type(holder)).__len__, holder)
        dictionary = holder if issubclass(type(holder), dict) else None
        return Place((id(holder), _LENGTH), f"the length of a {type(holder).__name__}", get, None, dictionary)

    def read_keys(self, holder: Any) -> None:
        # `move_to_end` leaves the version as it is.
        has_own_order = issubclass(type(holder), collections.OrderedDict) and dict.__len__(holder) > 1
        dictionary = holder if issubclass(type(holder), dict) and not has_own_order else None
        name, get = f"the keys of a {type(holder).__name__}", functools.partial(_keys, holder)
        if self._is_as_found(holder):
            self.read(Place((id(holder), _KEYS), name, get, None, dictionary))

    def contents(self, holder: Any) -> None:
        if not self._is_as_found(holder) or id(holder) in self._read_whole:
            return
        self._read_whole.add(id(holder))
        if (length := self._length(holder).get()) > MOST_ITEMS:
            raise Obstacle(f"goes through a container of over {MOST_ITEMS:,} items. Keep it in a tensor")
        if issubclass(type(holder), dict | set):
            self.read_keys(holder)
            keys: Any = _keys(holder) if issubclass(type(holder), dict) else ()
        else:
            self.read_length(holder)
            keys = range(length)
        for key in keys:
            self.read_item(holder, key)

    def rewrite(self, holder: Any) -> None:
        """It is about to change in a way that depends on all of it."""
        self.contents(holder)
        self._rewritten[id(holder)] = holder

    def append(self, holder: Any) -> None:
        """What is added to a list can be added again, whatever the list holds by then."""
        if issubclass(type(holder), collections.deque):
            self.rewrite(holder)
        elif id(holder) not in self._rewritten:
            self._appended.setdefault(id(holder), (holder, list.__len__(holder)))

    def _is_as_found(self, holder: Any) -> bool:
        """False once all that it holds follows from what was read."""
        if (appended := self._appended.pop(id(holder), None)) is not None:
            self.read(self._length(holder), appended[1])
            for index in range(min(appended[1], MOST_ITEMS + 1)):
                self.read_item(holder, index)
            if appended[1] > MOST_ITEMS:
                raise Obstacle(f"reads a list of over {MOST_ITEMS:,} items that it adds to")
            self._rewritten[id(holder)] = holder
        return id(holder) not in self._rewritten

    def was_changed(self, holder: Any) -> bool:
        return any(id(holder) in each for each in (self._written_holders, self._rewritten, self._appended))

    # What the step did

    def stores(self) -> Iterator[tuple[Place, Any]]:
        for key, place in self._written.items():
            if key[0] not in self._rewritten:
                value = place.get()
                if value is MISSING and key not in self.seen:
                    raise Obstacle(f"fails to set {place.name}")
                if key not in self.seen or not self._is_unchanged(key, value):
                    yield place, value

    def _is_unchanged(self, key: Hashable, value: Any) -> bool:
        """A changing number that is equal by chance may differ next time."""
        if id(value) in self.numbers.registers or key in self._twins:
            return value is self._twins.get(key)
        return self.seen[key][1].is_still(value)

    def rewritten(self) -> list[Any]:
        return list(self._rewritten.values())

    def appended(self) -> Iterator[tuple[Any, list[Any]]]:
        return (
            (holder, list.__getitem__(holder, slice(start, None)))
            for holder, start in self._appended.values()
        )

    def changed_unseen(self) -> Iterator[Place]:
        """What was read, and then changed by code that a replay would not repeat."""
        for key, (place, earlier) in self.seen.items():
            holder = key[0]
            is_explained = key in self._written or holder in self._rewritten
            if key[1] is _KEYS or key[1] is _LENGTH:
                is_explained = is_explained or holder in self._written_holders or holder in self._appended
            if not is_explained and not earlier.is_still(place.get()):
                yield place
