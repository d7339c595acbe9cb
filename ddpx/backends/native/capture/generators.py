"""Records how activation checkpointing saves and restores a generator, which no operator shows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from ddpx import trace
from ddpx.backends.native.capture.tape import Node, Tape
from ddpx.patches import Changes, Span, patch


class _OfTheGenerator:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


def _as_host_call(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return function(*args, **kwargs)
        return trace.host_call(_OfTheGenerator(function), *args)

    return call


def _after_a_split(function: Callable[..., Any]) -> Callable[..., Any]:
    """A recomputation starts here. In one compiled graph, inductor could merge it with the first pass."""

    def call(*args: Any) -> Any:
        trace.host_call(_OfTheGenerator(lambda: None))
        return function(*args)

    return call


@patch("`get_rng_state` and `set_rng_state`", Span.STEP, "A recomputation must draw what the first pass drew")
def recording_states(changes: Changes) -> None:
    for module in (torch, torch.cuda):
        changes.wrap(module, "get_rng_state", _as_host_call)
        changes.wrap(module, "set_rng_state", _as_host_call)
    changes.wrap(torch.utils.checkpoint, "detach_variable", _after_a_split)


def idle_calls(tape: Tape) -> set[Node]:
    """The calls that save and restore generators, if the step draws nothing and so needs none of them."""
    functions = {value for value, each in tape.constants.items() if type(each) is _OfTheGenerator}
    calls = {node for node in tape.nodes if node.is_host_call and not functions.isdisjoint(node.operands)}
    states = {node.results for node in calls}
    is_needed = any(
        node.draws or any((each.base in states) != (node in calls) for each in node.operands if each.layout)
        for node in (tape.nodes if calls else ())
    )
    return set() if is_needed else calls
