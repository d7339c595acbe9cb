"""Keeps an operator whole inside a compiled graph, where inductor's own form would give other results.

Inductor has its own dropout, and is free to reorder draws. So each draw is one opaque call of torch's kernel,
on the recorded strides, and a token passes from each to the next. The masks are then those of eager.
"""

import functools
import hashlib
import operator
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ddpx.backends.native.capture.program import Piece
from ddpx.backends.native.capture.tape import Layout, Node, Value, map_values, values_in

aten = torch.ops.aten

# The size of their workspace is known only to the real kernel.
_WITHOUT_FAKE_KERNEL = (aten.mkldnn_rnn_layer.default, aten.mkldnn_rnn_layer_backward.default)
# Inductor would drop the offset of their operand.
_BY_OFFSET = (aten.as_strided_copy.default, aten.as_strided_scatter.default)
_library = torch.library.Library("ddpx", "FRAGMENT")
_library.define("unfused(str key, Tensor? token, Tensor[] operands) -> Tensor[]")


class _Call(NamedTuple):
    node: Node
    given: list[Value]
    # The operands that it writes to. It works on copies, and returns those after its results.
    written: list[Value]

    @property
    def returned(self) -> list[Value]:
        return [*values_in(self.node.results), *self.written]

    def token(self) -> Tensor:
        return torch.empty(1, device=self.returned[0].layout.device)  # type: ignore[union-attr]


_calls: dict[str, _Call] = {}


def _laid_out(tensor: Tensor, layout: Any, must_copy: bool) -> Tensor:
    is_right = tensor.stride() == layout.strides or 0 in layout.strides
    return tensor if is_right and not must_copy else layout.empty().copy_(tensor)


def _pair(values: Any, tensors: Any, known: dict[Value, Tensor]) -> None:
    if isinstance(values, Value):
        known[values] = _laid_out(tensors, values.layout, must_copy=False)
    for value, tensor in zip(values, tensors, strict=True) if isinstance(values, list) else ():
        _pair(value, tensor, known)


def _run(key: str, token: Tensor | None, operands: list[Tensor]) -> list[Tensor]:
    node, given, written = call = _calls[key]
    known = {v: _laid_out(each, v.layout, v in written) for v, each in zip(given, operands, strict=True)}
    known |= {each: each.layout.empty() for each in written if each not in known}  # type: ignore[union-attr]
    with torch.set_grad_enabled(node.has_grad_mode), torch._C._AutoDispatchBelowAutograd():
        results = node.target(*map_values(node.args, known.get), **map_values(node.kwargs, known.get))
    _pair(node.results, results, known)
    return [*map(known.__getitem__, call.returned), call.token()]


def _outline(key: str, token: Tensor | None, operands: list[Tensor]) -> list[Tensor]:
    return [*(each.layout.empty() for each in _calls[key].returned), _calls[key].token()]  # type: ignore[union-attr]


_library.impl("unfused", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ddpx::unfused", _outline, lib=_library)


def is_needed(node: Node) -> bool:
    return node.draws or node.target in _WITHOUT_FAKE_KERNEL or node.target in _BY_OFFSET


def is_elementwise(node: Node) -> bool:
    target: Any = node.target
    return torch.Tag.pointwise in target.tags or target._opname.startswith("_foreach_")


def _bytes(value: Value) -> int:
    """Of each element, or 0 if it is no floating-point number."""
    assert value.layout is not None
    return value.layout.dtype.itemsize * value.layout.dtype.is_floating_point


def relying_on_rounding(piece: Piece) -> set[Node]:
    """Inductor skips the rounding of intermediates, and two kinds of code want exactly that rounding.

    They are `x.half().float()`, and updates of half-precision state, which may use Kahan summation.
    """
    written = {base for node in piece.nodes for base in node.writes}
    state = {each for each in piece.inputs if each in written and _bytes(each) == 2}
    found, narrowed = set(), set()
    for node in piece.nodes:
        if node.target is aten._to_copy.default:
            before, after = _bytes(node.args[0]), _bytes(node.results)
            if 0 < after < before:
                narrowed.add(node.results)
            elif after > before and node.args[0].base in narrowed:
                found.add(node)
        elif is_elementwise(node) and any(each.base in state for each in node.operands):
            found.add(node)
    return found


def add_call(
    graph: fx.Graph,
    node: Node,
    node_of: Callable[[Value], fx.Node],
    blank: Container[Value],
    token: fx.Node | None,
) -> tuple[Any, fx.Node]:
    """Return its results, nested as the node's are, and the next token."""
    operands = list(dict.fromkeys(node.operands))
    written = [each for each in operands if each.base in node.writes]
    call = _Call(node, [each for each in operands if each not in blank or each not in written], written)
    layout_of: Callable[[Value], Layout | None] = operator.attrgetter("layout")
    parts = (node.args, node.kwargs, node.results, call.given, call.written)
    text = repr((node.has_grad_mode, map_values(parts, layout_of), [*map(operands.index, node.operands)]))
    _calls.setdefault(key := f"{node.target}:{hashlib.sha256(text.encode()).hexdigest()[:16]}", call)
    if token is None:
        token = graph.call_function(aten.zeros.default, ([1],), {"device": call.returned[0].layout.device})  # type: ignore[union-attr]
    made = graph.call_function(torch.ops.ddpx.unfused.default, (key, token, list(map(node_of, call.given))))
    item = functools.partial(graph.call_function, operator.getitem)
    returned = {value: item((made, index)) for index, value in enumerate(call.returned)}
    for value in written:
        graph.call_function(aten.copy_.default, (node_of(value), returned[value]))
    return map_values(node.results, returned.get), item((made, len(returned)))
