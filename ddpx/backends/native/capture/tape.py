"""A tape lists the operators of one step, and the values that pass between them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def span(self) -> int:
        """The elements of memory from its first to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Value:
    """A tensor, or with no layout any other object. Its `number` is its key in a replay's values."""

    __slots__ = ("base", "layout", "number", "view")

    def __init__(self, number: int, layout: Layout | None) -> None:
        self.number, self.layout = number, layout
        # A view is no node of the tape. Whatever uses it makes it again, from the value that owns the memory.
        self.base: Value = self
        self.view: Node | None = None

    def __repr__(self) -> str:
        return f"%{self.number}"


@dataclass(eq=False, slots=True)
class Node:
    """One call. `args`, `kwargs` and `results` have a `Value` in the place of each tensor."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Any = None
    # The bases that it may write to.
    writes: tuple[Value, ...] = ()
    # Whether it must be called from Python at each replay, and so is in no CUDA graph or compiled graph.
    is_host_call: bool = False
    draws: bool = False
    has_grad_mode: bool = False
    # The user's `FILE:LINE`, for an operator that may refuse its operands' values.
    line: str = ""

    @property
    def operands(self) -> Iterator[Value]:
        return values_in((self.args, tuple(self.kwargs.values())))


class Read(NamedTuple):
    """A value that Python read. `nodes` compute it from constants, and from inputs as the step found them."""

    nodes: list[Node]
    result: Value
    answer: Any
    line: str


@dataclass
class Tape:
    nodes: list[Node] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    views: list[Node] = field(default_factory=list)
    # The tensors that the step made from Python's values, and the objects that host calls take.
    constants: dict[Value, Any] = field(default_factory=dict)
    # The tensors from before the step, each with the address of its storage.
    inputs: dict[Value, int] = field(default_factory=dict)
    written: set[Value] = field(default_factory=set)
    # The inputs that came as arguments, and those that overlap another while one of the two is written to.
    arguments: set[Value] = field(default_factory=set)
    overlapping: set[Value] = field(default_factory=set)
    results: list[Value] = field(default_factory=list)
    size: int = 0

    def written_storages(self) -> set[int]:
        return {self.inputs[each] for each in self.written if each in self.inputs}

    def value(self, layout: Layout | None) -> Value:
        self.size += 1
        return Value(self.size - 1, layout)

    def constant(self, held: Any) -> Value:
        value = self.value(Layout.of(held) if isinstance(held, Tensor) else None)
        self.constants[value] = held
        return value

    def view(self, node: Node, source: Value) -> None:
        """Make `node`'s results views of `source`."""
        self.views.append(node)
        for result in values_in(node.results):
            result.base, result.view = source.base, node


def values_in(nested: Any) -> Iterator[Value]:
    if type(nested) is Value:
        yield nested
    elif type(nested) in (list, tuple):
        for each in nested:
            if type(each) is Value:
                yield each
            elif type(each) in (list, tuple):
                yield from values_in(each)


def map_values(nested: Any, function: Callable[[Value], Any]) -> Any:
    if type(nested) is Value:
        return function(nested)
    if type(nested) in (list, tuple):
        return type(nested)([map_values(each, function) for each in nested])
    if type(nested) is dict:
        return {name: map_values(each, function) for name, each in nested.items()}
    return nested
