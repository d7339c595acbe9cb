"""A program that gives what a trace returned, and repeats what it changed in Python."""

import collections
import copy
import functools
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddpx.backends.xla.capture.launch import Launch
from ddpx.backends.xla.runtime import lazy
from ddpx.capture import cpython, structures
from ddpx.capture.arguments import Arguments
from ddpx.capture.guards import ByValue, Source, Unsupported
from ddpx.capture.natives import Category, category_of
from ddpx.capture.observer.guard_builder import content_of
from ddpx.capture.observer.memory import GRADIENT, Memory, is_device_tensor
from ddpx.capture.observer.observation import Observation
from ddpx.capture.program import Program
from ddpx.wrapper_tensor import WrapperTensor

# The registers that a replay fills, each with a list.
SOURCES, OUTPUTS, UPLOADS, NUMBERS, ARGUMENTS = range(5)


@dataclass(eq=False)
class _OnTheHost(ByValue):
    array: Any

    def __eq__(self, other: Any) -> bool:
        return content_of(self.array) == content_of(other.array)

    def copy(self) -> Any:
        return self.array.clone() if isinstance(self.array, Tensor) else copy.copy(self.array)


def _put(place: Source, value: Any) -> None:
    assert place.put is not None
    place.put(value)


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


class Effects:
    """Make it before the launch, while the trace's tensors are as it left them."""

    def __init__(
        self, observation: Observation, memory: Memory, launch: Launch, arguments: Arguments
    ) -> None:
        self._observation, self._memory, self._launch = observation, memory, launch
        self._arguments, self._snapshot = arguments, launch.snapshot
        self.program = Program()
        self.program.registers += [None] * 5
        # New tensors that came straight from the host.
        self.uploads: list[Tensor] = []
        # The gradients that the step replaces, and the numbers of the sources that the program takes.
        self.replaced: list[Source] = []
        self.taken: set[int] = set()
        self._outputs = {id(t): i for i, aliases in enumerate(launch.results) for t in aliases}
        self._views = {id(view): i for i, view in enumerate(launch.views, len(launch.results))}
        self._explained: set[int] = set()
        self._built: dict[int, tuple[Any, int | None]] = {}
        self._leaves = {id(v): i for i, v in reversed(list(enumerate(arguments.values)))}
        self._source_numbers: dict[int, int] = {}

    def build(self, result: Any) -> int:
        """Return the register of the result."""
        memory, call, constant = self._memory, self.program.call, self.program.constant
        for tensor in self._launch.rebound:
            memory.specialize(tensor)
            call(setattr, self._old(tensor), constant("data"), self._new_tensor(tensor))
        # All values are made first, since a place may be read for one and written by another.
        stores = [(place, self._value(value)) for place, value in list(memory.stores())]
        changes: list[tuple[Any, ...]] = [(_put, constant(place), value) for place, value in stores]
        self.replaced = [place for place, _ in stores if place.name == GRADIENT]
        for holder in memory.rewritten():
            keys = tuple(structures.members(holder))
            items = [dict.__getitem__(holder, key) for key in keys] if isinstance(holder, dict) else keys
            named = self._value(keys if isinstance(holder, dict) else None)
            changes.append((structures.refill, constant(holder), named, *map(self._value, items)))
        for holder, items in list(memory.appended()):
            changes.append((structures.extend, constant(holder), *map(self._value, items)))
        for position, form, earlier in self._observation.given:
            now, parts = structures.take_apart(self._arguments.values[position])
            if now != form or not all(each.is_still(part) for each, part in zip(earlier, parts, strict=True)):
                given = self._item(ARGUMENTS, position)
                changes.append((structures.fill, given, self._value(now), *map(self._value, parts)))
        register = self._value(result)
        for change in changes:
            call(*change)
        if len(self._explained) < len(self._launch.results) + len(self._launch.views):
            raise Unsupported(
                "leaves a tensor for code outside it, as for an optimizer. Move that code inside"
            )
        return register

    def source_number(self, tensor: Tensor) -> int:
        source, numbers = self._memory.use_tensor(tensor), self._source_numbers
        assert source is not None
        for number, each in enumerate(self._memory.inputs[len(numbers) :], len(numbers)):
            numbers[id(each)] = number
        return numbers[id(source)]

    def _item(self, register: int, index: int) -> int:
        return self.program.call(operator.getitem, register, self.program.constant(index))

    def _old(self, tensor: Tensor) -> int:
        self.taken.add(number := self.source_number(tensor))
        return self._item(SOURCES, number)

    def _value(self, value: Any) -> int:
        if (
            category_of(type(value)) is Category.ATOM or type(value) is tuple
        ):  # Which are one object is chance.
            return self._build(value)
        if id(value) not in self._built:
            self._built[id(value)] = value, None
            self._built[id(value)] = value, self._build(value)
        if (register := self._built[id(value)][1]) is None:
            raise Unsupported(f"leaves a new {type(value).__name__} that holds itself. Keep plain data")
        return register

    def _build(self, value: Any) -> int:
        memory, cls, category = self._memory, type(value), category_of(type(value))
        if (register := memory.scalars.registers.get(id(value))) is not None and cls is not Tensor:
            return self._item(NUMBERS, register)
        if is_device_tensor(value):
            return self._old(value) if self._snapshot.find(value) else self._new_tensor(value)
        if (position := self._leaves.get(id(value))) is not None and category is not Category.ATOM:
            return self._item(ARGUMENTS, position)
        # A small number or a string may be an argument only by chance.
        self._observation.uses(value if category is Category.ATOM or register is not None else None)
        if category is Category.ATOM:
            return self.program.constant(value)
        if cls is types.MethodType:
            return self._made(cls, value.__func__, value.__self__)
        if cls is slice:
            return self._made(cls, value.start, value.stop, value.step)
        if cls is tuple:
            return self._made(_tuple, *value)
        if memory.ages.is_old(value):
            return self.program.constant(value)
        return self._new_object(value)

    def _made(self, function: Callable[..., Any], *parts: Any) -> int:
        return self.program.call(function, *map(self._value, parts))

    def _new_object(self, value: Any) -> int:
        cls, category = type(value), category_of(type(value))
        if cls is functools.partial:
            return self._made(_partial, value.func, value.args, value.keywords)
        if category is Category.ARRAY or (
            category is Category.TENSOR and not isinstance(value, WrapperTensor)
        ):
            is_a_view = (value._base if category is Category.TENSOR else value.base) is not None
            if not is_a_view and not getattr(value, "requires_grad", False):
                return self.program.call(
                    _OnTheHost.copy, self.program.constant(_OnTheHost(_OnTheHost(value).copy()))
                )
        elif structures.can_take_apart(cls) and cpython.native_base(cls) is not collections.deque:
            form, parts = structures.take_apart(value)
            return self._made(structures.put_together, cls, form, *parts)
        raise Unsupported(
            f"leaves a new {cls.__name__}, which ddpx cannot make again. Keep tensors and plain data"
        )

    def _new_tensor(self, tensor: Tensor) -> int:
        is_new = self._snapshot.find(tensor) is None
        if is_new and (type(tensor) is not Tensor or vars(tensor) or tensor.requires_grad):
            raise Unsupported(f"leaves a new {type(tensor).__name__} that is no plain tensor. Detach it")
        storage, number = lazy.storage_of(tensor), lazy.creation_order(tensor)
        if (index := self._outputs.get(id(tensor))) is not None:
            is_an_alias = index in self._explained
            self._explained.add(index)
            output = self._item(OUTPUTS, index)
            return self.program.call(Tensor.detach, output) if is_an_alias else output
        for found in self._snapshot.by_storage.get(storage, ()):
            if (old := found.reference()) is not None and lazy.creation_order(old) == number:
                self._explained.add(self._views[id(tensor)]) if id(tensor) in self._views else None
                return self.program.call(Tensor.detach, self._old(old))
        if storage not in self._snapshot.by_storage:
            self.uploads.append(tensor)
            return self._item(UPLOADS, len(self.uploads) - 1)
        if id(tensor) in self._views and self._in_arguments(storage):
            self._explained.add(self._views[id(tensor)])
            return self._item(OUTPUTS, self._views[id(tensor)])
        raise Unsupported("leaves a view of a tensor that was there before. Clone the view")

    def _in_arguments(self, storage: int) -> list[Any]:
        return [each for each in self._snapshot.by_storage[storage] if id(each.reference()) in self._leaves]


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items
