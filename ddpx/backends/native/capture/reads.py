"""Decides which of Python's reads from the device leave a step replayable.

A value that follows from constants alone is the same at each call. A yes or a no about integer inputs, as
transformers asks of each attention mask, can be computed again before a replay, and so becomes a guard.
"""

from collections.abc import Callable
from typing import Any

import torch

from ddpx.backends.native.capture.tape import Node, Read, Tape, Value, values_in
from ddpx.capture.guards import Unsupported
from ddpx.host import frames

aten = torch.ops.aten

# A guard runs at each call, so it must be cheap.
_MOST_NODES = 48
History = frozenset[Node]


def _refusal() -> Unsupported:
    if (reader := frames.innermost_line_of_a_framework()) is not None:
        return Unsupported(f"calls {reader}, which reads a value from the device. Call that in a hook")
    return Unsupported(
        "reads a value from the device. Keep it in a tensor, branch with torch.where, or read it in a hook"
    )


class Reads:
    def __init__(self, tape: Tape, line: Callable[[], str]) -> None:
        self._tape, self._line = tape, line
        # For each base, the nodes that gave it its present values. None if it cannot be computed ahead.
        self._histories: dict[Value, History | None] = {}
        self._uniform: set[Value] = set()

    def _history(self, base: Value) -> History | None:
        if base in self._histories:
            return self._histories[base]
        if base in self._tape.inputs:
            dtype = base.layout.dtype  # type: ignore[union-attr]
            return None if dtype.is_floating_point or dtype.is_complex else frozenset()
        return frozenset() if base in self._tape.constants else None

    def _history_of_call(self, node: Node) -> History | None:
        history = frozenset([node])
        for operand in node.operands:
            if (own := self._history(operand.base)) is None:
                return None
            history |= own
        return history if len(history) <= _MOST_NODES else None

    def follow(self, node: Node) -> None:
        if node.target is aten.rand.default:
            self._uniform.add(node.results)
        elif node.target is aten.lt.Scalar and node.args[0] in self._uniform and node.args[1] <= 0:
            # LayerDrop draws and compares even when it is off.
            shape, _, dtype, device = node.results.layout
            node.target, node.args = aten.zeros.default, ([*shape],)
            node.kwargs = {"dtype": dtype, "device": device}
        is_opaque = node.draws or node.is_host_call
        if node.writes:
            self._uniform.difference_update(node.writes)
            self._tape.written.update(node.writes)
            is_opaque |= any(each in self._tape.inputs for each in node.writes)
        history = None if is_opaque else self._history_of_call(node)
        for base in (*node.writes, *values_in(node.results)):
            self._histories[base] = history

    def note_answer(self, node: Node, answer: Any) -> None:
        """`node` has returned `answer` to Python."""
        if (history := self._history_of_call(node)) is None:
            raise _refusal()
        inputs = self._tape.inputs
        storages = {inputs[each.base] for step in history for each in step.operands if each.base in inputs}
        if storages and (type(answer) is not bool or not storages.isdisjoint(self._tape.written_storages())):
            raise _refusal()
        node.results = self._tape.value(None)
        nodes = [each for each in self._tape.nodes if each in history]
        self._tape.reads.append(Read([*nodes, node], node.results, answer, self._line()))

    def note_memory(self, value: Value) -> None:
        """Code has looked at a tensor's memory with no operator, as `tolist` does."""
        self.note_answer(Node(aten.alias.default, (value,)), None)
