"""Builds the program that rebuilds a step's result, and repeats what the step changed in Python."""

import collections
import copy
import functools
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddpx.capture import cpython, structures
from ddpx.capture.guards import ByValue, Source, Unsupported
from ddpx.capture.natives import Category, category_of
from ddpx.capture.observer.guard_builder import content_of
from ddpx.capture.observer.memory import GRADIENT, Memory
from ddpx.capture.observer.observation import Observation
from ddpx.capture.program import Program
from ddpx.wrapper_tensor import WrapperTensor

# The registers that a replay fills, each with a list.
_LISTS = INPUTS, OUTPUTS, SCALARS, ARGUMENTS = range(4)


@dataclass(eq=False)
class _OnTheHost(ByValue):
    array: Any

    def __eq__(self, other: Any) -> bool:
        return content_of(self.array) == content_of(other.array)

    def copy(self) -> Any:
        return self.array.clone() if isinstance(self.array, Tensor) else copy.copy(self.array)


def _put(source: Source, value: Any) -> None:
    assert source.put is not None
    source.put(value)


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


class SideEffects:
    def __init__(self, observation: Observation, memory: Memory) -> None:
        self._observation, self._memory = observation, memory
        self._capture, self._arguments = observation.capture, observation.arguments
        self.program = Program()
        self.program.registers += [None] * len(_LISTS)
        self.replaced_gradients: list[Source] = []
        # The positions of the input tensors that the program takes.
        self.needed_inputs: set[int] = set()
        self._taken_outputs: set[int] = set()
        self._built: dict[int, tuple[Any, int | None]] = {}
        self._leaves = {id(v): i for i, v in reversed(list(enumerate(self._arguments.values)))}

    def build(self, result: Any) -> int:
        """Return the register of the result."""
        memory, call, constant = self._memory, self.program.call, self.program.constant
        for tensor in self._capture.rebound():
            memory.specialize(tensor)
            call(setattr, self._old(tensor), constant("data"), self._new_tensor(tensor))
        # All values are made first, since a source may be read for one and written by another.
        stores = [(source, self._value(value)) for source, value in list(memory.stores())]
        changes: list[tuple[Any, ...]] = [(_put, constant(source), value) for source, value in stores]
        self.replaced_gradients = [source for source, _ in stores if source.name == GRADIENT]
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
        return register

    def _item(self, register: int, index: int) -> int:
        return self.program.call(operator.getitem, register, self.program.constant(index))

    def _old(self, tensor: Tensor) -> int:
        self.needed_inputs.add(position := self._memory.position_of(tensor))
        return self._item(INPUTS, position)

    def _value(self, value: Any) -> int:
        # Whether two equal atoms or tuples are one object is chance, and would make two programs differ.
        if category_of(type(value)) is Category.ATOM or type(value) is tuple:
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
            return self._item(SCALARS, register)
        if memory.is_device_tensor(value):
            return self._new_tensor(value) if self._capture.before(value) is None else self._old(value)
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
        is_new = self._capture.before(tensor) is None
        if is_new and tensor.grad_fn is not None:
            self._capture.detach_if_spent(tensor)
            if tensor.grad_fn is not None:
                raise Unsupported(
                    "leaves a tensor whose backward pass is still to come. Detach it, or use no_grad"
                )
        if is_new and tensor.requires_grad:
            raise Unsupported("leaves a new tensor that requires a gradient. Detach it")
        if is_new and (type(tensor) is not Tensor or vars(tensor)):
            raise Unsupported(f"leaves a new {type(tensor).__name__} that is no plain tensor. Detach it")
        output = self._capture.output_of(tensor, self._leaves)
        if isinstance(output, Tensor):
            return self.program.call(Tensor.detach, self._old(output))
        if output in self._taken_outputs:  # Another object with the same value.
            return self.program.call(Tensor.detach, self._item(OUTPUTS, output))
        self._taken_outputs.add(output)
        return self._item(OUTPUTS, output)


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items
