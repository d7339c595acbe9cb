"""The sources that one trace read and wrote, in objects that were there before it."""

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from ddpx.capture import cpython, structures
from ddpx.capture.arguments import tensor_kind
from ddpx.capture.capturer import Capture, Capturer
from ddpx.capture.guards import MISSING, Guard, Source, Unsupported, same
from ddpx.capture.observer.ages import Ages
from ddpx.capture.observer.dynamic_scalars import DynamicScalars

MOST_ITEMS = 100_000
GRADIENT = "a gradient"
_KEYS, _NAMES, _LENGTH = object(), object(), object()


class TensorInput(NamedTuple):
    """Where a replay finds a device tensor. It may be another one each time, if it is of the same kind."""

    position: int
    source: Source
    # What `Capture.before` said of the tensor that was there.
    snapshot: Any
    kind: Any


class Earlier:
    """A value that a source held. A device tensor is held weakly: each live one is an output of the graph."""

    __slots__ = ("_is_weak", "_value")

    def __init__(self, value: Any, is_device_tensor: bool) -> None:
        self._is_weak, self._value = is_device_tensor, weakref.ref(value) if is_device_tensor else value

    def is_still(self, value: Any) -> bool:
        if self._is_weak:
            return any(each is self._value for each in weakref.getweakrefs(value))
        return same(value, self._value)


def _put_entry(holder: Any, key: Any, value: Any) -> None:
    cpython.native_base(type(holder)).__setitem__(holder, key, value)


def _item_of(source: Source, index: int) -> Any:
    return source.get()[index]


def _keys(holder: Any) -> tuple[Any, ...]:
    return tuple(structures.members(holder))


def _names_of_class(attributes: dict[str, Any]) -> tuple[str, ...]:
    """Copying or pickling an instance, as a checkpoint does, leaves a cache in its class."""
    return tuple(name for name in attributes if name != "__slotnames__")


class Memory:
    """Collects guards and writes. A back end sees it through the `Inputs` protocol."""

    def __init__(
        self, capturer: Capturer, capture: Capture, scalars: DynamicScalars, dynamic: dict[Hashable, Any]
    ) -> None:
        """`dynamic` has the unique copy that each changing number's source now holds, by the source's key."""
        self.ages, self.scalars, self._dynamic = Ages(), scalars, dynamic
        self.capturer, self.is_device_tensor, self.before = (
            capturer,
            capturer.is_device_tensor,
            capture.before,
        )
        self.count_operators = capture.count_operators
        self.guards: list[Guard] = []
        self.arrays: list[Any] = []
        self.inputs: list[TensorInput] = []
        # Why this call cannot be replayed though the next may be, as when it makes the optimizer's state.
        # It is followed to its end, to learn which numbers change.
        self.unsupported_for_now: str | None = None
        # The first input of each tensor, by the identity of its snapshot.
        self._input_of: dict[int, TensorInput] = {}
        self.argument_containers: dict[int, Source] = {}
        self.on_hooks: Callable[[Any], None] = self.contents
        self.on_first_read: Callable[[Source], None] = lambda source: None
        self.seen: dict[Any, tuple[Source, Earlier]] = {}
        self._written: dict[Any, Source] = {}
        self._read_whole: set[int] = set()
        self._written_holders: set[int] = set()
        self._rewritten: dict[int, Any] = {}
        self._appended: dict[int, tuple[Any, int]] = {}
        self._classes: dict[int, type] = {}

    # Sources

    def read(self, source: Source, value: Any = MISSING) -> None:
        if source.key in self.seen or source.key in self._written:
            return
        value = source.get() if value is MISSING else value
        self.seen[source.key] = source, Earlier(value, is_device_tensor := self.is_device_tensor(value))
        self.on_first_read(source)
        if value is self._dynamic.get(source.key, _KEYS):
            self.scalars.follow(value, source)
        elif is_device_tensor:
            self._read_tensor(source, value)
        elif type(value) is tuple and value and all(map(self.is_device_tensor, value)):
            self._read_tensors(source, value)
        elif (argument := self.argument_containers.get(id(value))) is not None:
            self.guards.append(
                (Source(source.key, source.name, lambda: source.get() is argument.get()), True)
            )
        else:
            self.guards.append((source, value))
            if issubclass(type(value), dict):
                self.ages.make_old(value)

    def write(self, source: Source) -> None:
        self._written.setdefault(source.key, source)

    def field(self, owner: Any, descriptor: Any) -> Source:
        """A slot, a cell's contents, or another attribute that C code keeps."""

        def get() -> Any:
            try:
                return descriptor.__get__(owner)
            except (AttributeError, ValueError):
                return MISSING

        name, put = descriptor.__name__, functools.partial(descriptor.__set__, owner)
        return Source((id(owner), name), "a variable" if name == "cell_contents" else f"`{name}`", get, put)

    # Tensors

    def _read_tensor(self, source: Source, tensor: torch.Tensor) -> None:
        if type(tensor) is torch.Tensor and not tensor.requires_grad:
            self._add_input(source, tensor)
        else:
            self.guards.append((source, tensor))
            self.specialize(tensor)

    def _read_tensors(self, source: Source, tensors: tuple[torch.Tensor, ...]) -> None:
        """A tuple that each step replaces, such as an LSTM's state, holds inputs like any attribute."""

        def length() -> int | None:
            return len(value) if type(value := source.get()) is tuple else None

        self.guards.append((Source(source.key, source.name, length), len(tensors)))
        for index, tensor in enumerate(tensors):
            get = functools.partial(_item_of, source, index)
            self._read_tensor(Source((source.key, index), source.name, get), tensor)

    def _add_input(self, source: Source, tensor: torch.Tensor) -> None:
        if (before := self.before(tensor)) is None and source.name == GRADIENT:
            raise Unsupported("reads an argument's gradient. Set `requires_grad` on a detached copy of it")
        if before is None:
            self.unsupported_for_now = (
                f"finds a new tensor in {source.name}, which ddpx did not see it put there"
            )
            return
        self.inputs.append(TensorInput(len(self.inputs), source, before, tensor_kind(tensor)))
        self._input_of.setdefault(id(before), self.inputs[-1])

    def _refuse_a_wrapper(self, tensor: torch.Tensor) -> None:
        if self.capturer.wraps_others(tensor):
            raise Unsupported(f"uses a {type(tensor).__name__}, which wraps other tensors. Use those instead")

    def snapshots(self) -> list[Any]:
        return [each.snapshot for each in self.inputs]

    def position_of(self, tensor: torch.Tensor) -> int:
        tensor_input = self.use_tensor(tensor)
        assert tensor_input is not None
        return tensor_input.position

    def position_if_read(self, snapshot: Any) -> int | None:
        return self._input_of[id(snapshot)].position if id(snapshot) in self._input_of else None

    def host_arrays(self) -> list[Any]:
        return self.arrays

    def fed_scalars(self) -> dict[int, Any]:
        return {register: self.scalars.values[register] for register in self.scalars.fed}

    def use_tensor(self, tensor: torch.Tensor) -> TensorInput | None:
        """Make a device tensor an input, unless the step has made it."""
        self._refuse_a_wrapper(tensor)
        if (before := self.before(tensor)) is not None and id(before) not in self._input_of:
            self.specialize(tensor)
        return self._input_of.get(id(before))

    def specialize(self, tensor: torch.Tensor) -> None:
        """Replay with this very tensor only."""
        self._refuse_a_wrapper(tensor)
        if ("fixed", id(tensor)) in self.seen or self.before(tensor) is None:
            return
        source = Source(("fixed", id(tensor)), "a tensor", functools.partial(operator.getitem, (tensor,), 0))
        self.seen[source.key] = source, Earlier(tensor, is_device_tensor=True)
        self._add_input(source, tensor)
        if not tensor.is_leaf:
            self.unsupported_for_now = (
                "uses a tensor with an autograd history from before the step. Detach it"
            )
        elif tensor.requires_grad or type(tensor) is not torch.Tensor:
            self.read(gradient := self.gradient(tensor))
            self.write(gradient)
            self._read_hooks(tensor)

    def use_wrapper(self, tensor: torch.Tensor) -> None:
        """Guard a `WrapperTensor`'s shape and hooks. It declares its values itself, through `ddpx.trace`."""
        if (id(tensor), "kind") not in self.seen and self.ages.is_old(tensor):
            self.read(Source((id(tensor), "kind"), "a tensor", functools.partial(tensor_kind, tensor)))
            self._read_hooks(tensor)

    def _read_hooks(self, tensor: torch.Tensor) -> None:
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            get = functools.partial(getattr, tensor, name)
            self.read(Source((id(tensor), name), "a tensor's hooks", get))
            if get() is not None:
                self.on_hooks(get())

    def gradient(self, tensor: torch.Tensor) -> Source:
        get, put = (functools.partial(access, tensor, "grad") for access in (getattr, setattr))
        return Source((id(tensor), "grad"), GRADIENT, get, put)

    # Containers

    def dictionary_of(self, cls: type) -> dict[str, Any]:
        self._classes[id(dictionary := cpython.dictionary_of(cls))] = cls
        self.ages.make_old(dictionary)
        return dictionary

    def _item(self, holder: Any, key: Any) -> Source:
        name, put = f"`{key}`" if type(key) is str else "an item", functools.partial(_put_entry, holder, key)
        if not issubclass(type(holder), dict):
            get = cpython.native_base(type(holder)).__getitem__
            return Source((id(holder), key), name, functools.partial(get, holder, key), put)
        if (cls := self._classes.get(id(holder))) is not None:
            put = functools.partial(type.__setattr__, cls, key)
        return Source((id(holder), key), name, functools.partial(dict.get, holder, key, MISSING), put, holder)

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
            self.read(Source((id(holder), member), "the members of a set", get))

    def read_length(self, holder: Any) -> None:
        if issubclass(type(holder), dict) and id(holder) in self._written_holders:
            self.read_keys(holder)  # Whether a write added to it depends on them.
        elif (id(holder), _LENGTH) not in self.seen and self._is_as_found(holder):
            self.read(self._length(holder))

    def _length(self, holder: Any) -> Source:
        get = functools.partial(cpython.native_base(type(holder)).__len__, holder)
        dictionary = holder if issubclass(type(holder), dict) else None
        return Source(
            (id(holder), _LENGTH), f"the length of a {type(holder).__name__}", get, None, dictionary
        )

    def read_keys(self, holder: Any) -> None:
        # `move_to_end` leaves the version as it is.
        has_own_order = issubclass(type(holder), collections.OrderedDict) and dict.__len__(holder) > 1
        dictionary = holder if issubclass(type(holder), dict) and not has_own_order else None
        name, get = f"the keys of a {type(holder).__name__}", functools.partial(_keys, holder)
        if self._is_as_found(holder):
            self.read(Source((id(holder), _KEYS), name, get, None, dictionary))

    def read_names_of_class(self, attributes: dict[str, Any]) -> None:
        if self._is_as_found(attributes):
            get = functools.partial(_names_of_class, attributes)
            self.read(Source((id(attributes), _NAMES), "the attributes of a class", get, None, attributes))

    def contents(self, holder: Any) -> None:
        if not self._is_as_found(holder) or id(holder) in self._read_whole:
            return
        self._read_whole.add(id(holder))
        if (length := self._length(holder).get()) > MOST_ITEMS:
            raise Unsupported(f"goes through a container of over {MOST_ITEMS:,} items. Keep it in a tensor")
        if issubclass(type(holder), dict | set):
            self.read_keys(holder)
            keys: Any = _keys(holder) if issubclass(type(holder), dict) else ()
        else:
            self.read_length(holder)
            keys = range(length)
        for key in keys:
            self.read_item(holder, key)

    def rewrite(self, holder: Any) -> None:
        """The container is about to change in a way that depends on all its items. A replay refills it."""
        self.contents(holder)
        self._rewritten[id(holder)] = holder

    def append(self, holder: Any) -> None:
        """What is added to a list can be added again, whatever the list holds by then."""
        if issubclass(type(holder), collections.deque):
            self.rewrite(holder)
        elif id(holder) not in self._rewritten:
            self._appended.setdefault(id(holder), (holder, list.__len__(holder)))

    def _is_as_found(self, holder: Any) -> bool:
        """Whether reads of the container still need guards. After a rewrite, its items follow from others."""
        if (appended := self._appended.pop(id(holder), None)) is not None:
            self.read(self._length(holder), appended[1])
            for index in range(min(appended[1], MOST_ITEMS + 1)):
                self.read_item(holder, index)
            if appended[1] > MOST_ITEMS:
                raise Unsupported(f"reads a list of over {MOST_ITEMS:,} items that it adds to")
            self._rewritten[id(holder)] = holder
        return id(holder) not in self._rewritten

    def was_changed(self, holder: Any) -> bool:
        return any(id(holder) in each for each in (self._written_holders, self._rewritten, self._appended))

    # What the step did

    def stores(self) -> Iterator[tuple[Source, Any]]:
        for key, source in self._written.items():
            if key[0] not in self._rewritten:
                value = source.get()
                if value is MISSING and key not in self.seen:
                    raise Unsupported(f"fails to set {source.name}")
                if key not in self.seen or not self._is_unchanged(key, value):
                    yield source, value

    def _is_unchanged(self, key: Hashable, value: Any) -> bool:
        """A changing number that is equal by chance may differ next time."""
        if id(value) in self.scalars.registers or key in self._dynamic:
            return value is self._dynamic.get(key)
        return self.seen[key][1].is_still(value)

    def rewritten(self) -> list[Any]:
        return list(self._rewritten.values())

    def appended(self) -> Iterator[tuple[Any, list[Any]]]:
        return (
            (holder, list.__getitem__(holder, slice(start, None)))
            for holder, start in self._appended.values()
        )

    def changed_unseen(self) -> Iterator[Source]:
        """What was read, and then changed by code that a replay would not repeat."""
        for key, (source, earlier) in self.seen.items():
            holder = key[0]
            is_explained = key in self._written or holder in self._rewritten
            if key[1] is _KEYS or key[1] is _NAMES or key[1] is _LENGTH:
                is_explained = is_explained or holder in self._written_holders or holder in self._appended
            if not is_explained and not earlier.is_still(source.get()):
                yield source
