"""Splits a tape at its host calls, and makes each piece an FX graph."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ddpx.backends.native.capture.tape import Node, Value, map_values, values_in

# A replay's tensors and objects, by the number of their `Value`.
Values = dict[int, Any]


class GraphBuilder:
    """Adds nodes to an FX graph, and before each the views that it takes."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.known: dict[Value, fx.Node] = {}

    def node_of(self, value: Value) -> fx.Node:
        if value not in self.known:
            assert value.view is not None
            self.add(value.view)
        return self.known[value]

    def add(self, node: Node) -> None:
        args, kwargs = map_values(node.args, self.node_of), map_values(node.kwargs, self.node_of)
        self.bind(node.results, self.call(node, args, kwargs))

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        return self.graph.call_function(node.target, args, kwargs)

    def bind(self, results: Any, made: Any) -> None:
        if isinstance(results, Value):
            self.known[results] = made
        for index, each in enumerate(results if isinstance(results, list) else ()):
            if isinstance(made, list):
                self.bind(each, made[index])
            elif any(values_in(each)):
                self.bind(each, self.graph.call_function(operator.getitem, (made, index)))


def _at_line(line: str, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return target(*args, **kwargs)
    except Exception as error:
        error.add_note(f"The step was being replayed. This is the operator that {line} calls.")
        raise


class _EagerBuilder(GraphBuilder):
    """Each operator runs as it did in the recorded step."""

    _has_grad_mode = False

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        if node.line:
            given: Any = node.line, node.target, *args
            return self.graph.call_function(_at_line, given, kwargs)
        return super().call(node, args, kwargs)

    def add_in_its_mode(self, node: Node) -> None:
        """Some kernels, such as oneDNN's LSTM, keep what their backward pass needs only in grad mode."""
        if node.has_grad_mode != self._has_grad_mode:
            self._has_grad_mode = node.has_grad_mode
            self.graph.call_function(torch._C._set_grad_enabled, (node.has_grad_mode,))
        self.add(node)


@dataclass(eq=False)
class Piece:
    """Nodes that are all host calls, or none. Only bases pass between pieces, so none aliases another."""

    nodes: list[Node]
    is_host_call: bool
    inputs: list[Value]
    outputs: list[Value]
    # The numbers of the inputs that nothing needs afterwards.
    spent: list[int]

    @functools.cached_property
    def function(self) -> Callable[[list[Any]], Sequence[Any]]:
        """It empties its list, so that each tensor is freed after its last use."""
        builder = _EagerBuilder()
        given = builder.graph.placeholder("given")
        for value in reversed(self.inputs):
            builder.known[value] = builder.graph.call_method("pop", (given,))
        for node in self.nodes:
            builder.add_in_its_mode(node)
        builder.graph.call_function(torch._C._set_grad_enabled, (False,))
        builder.graph.output([builder.node_of(each) for each in self.outputs])
        return fx.GraphModule({}, builder.graph).forward

    @functools.cached_property
    def _numbers(self) -> tuple[list[int], list[int]]:
        return [each.number for each in self.inputs], [each.number for each in self.outputs]

    def run(self, values: Values) -> None:
        inputs, outputs = self._numbers
        given = list(map(values.__getitem__, inputs))
        for number in self.spent:
            del values[number]
        values.update(zip(outputs, self.function(given), strict=True))


def _bases(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(each.base for each in values))


def split(
    nodes: Sequence[Node],
    results: Sequence[Value],
    is_host_call: Callable[[Node], bool] = operator.attrgetter("is_host_call"),
) -> list[Piece]:
    """Pieces that leave the bases of `results` among the values."""
    runs = [(kind, list(members)) for kind, members in itertools.groupby(nodes, is_host_call)]
    needed, pieces = set(_bases(results)), []
    for kind, members in reversed(runs):
        made = {each: None for node in members for each in values_in(node.results)}
        inputs = [each for each in _bases(v for node in members for v in node.operands) if each not in made]
        outputs = [each for each in made if each in needed]
        pieces.append(Piece(members, kind, inputs, outputs, [v.number for v in inputs if v not in needed]))
        needed.update(inputs)
    return pieces[::-1]


def viewing(results: Sequence[Value]) -> Piece:
    """The piece that makes `results` from their bases."""
    return Piece([], True, _bases(results), list(results), [])


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """The state in which the recorder met each operator."""
    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield
