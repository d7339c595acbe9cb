"""Says why a step compiled again, by comparing the call with the one that compiled before."""

from typing import NamedTuple

import torch

from ddpx.backend import Call, Reshaping, Step
from ddpx.capture.arguments import named_leaves
from ddpx.capture.call_log import CallLog
from ddpx.capture.public_values import PLAIN, public_values


class Signature(NamedTuple):
    """A call's arguments, by the expressions that reach them. Take it before the step can change them."""

    # Each one's shape, dtype, device and `requires_grad`.
    tensors: dict[str, tuple[tuple[int, ...], torch.dtype, str, bool]]
    values: dict[str, str]

    @classmethod
    def of(cls, call: Call) -> "Signature":
        signature = cls({}, {})
        for name, leaf in named_leaves(call.arguments).items():
            if isinstance(leaf, torch.Tensor):
                signature.tensors[name] = tuple(leaf.shape), leaf.dtype, leaf.device.type, leaf.requires_grad
            elif isinstance(leaf, PLAIN):
                signature.values[name] = repr(leaf)
        return signature


class _Compiled(NamedTuple):
    signature: Signature
    state: dict[str, str]
    calls: CallLog


class Recompiles:
    """Keeps, for each phase of a step, what the last call that compiled was like."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._compiled: dict[str, _Compiled] = {}

    def note(
        self,
        call: Call,
        signature: Signature,
        calls: CallLog,
        *,
        compiles: int,
        seconds: float,
        graph_break: str | None,
        known_cause: str | None,
    ) -> None:
        """`graph_break` is the line of the first one. `known_cause` is what the back end saw change."""
        step, earlier = self._step, self._compiled.get(call.phase)
        if earlier is not None and not compiles:
            return
        now = self._compiled[call.phase] = _Compiled(signature, public_values(step.roots, step.opaque), calls)
        reason, is_expected = call.phase or "first call", True
        if earlier is not None and earlier.signature.tensors != signature.tensors:
            reason, is_expected = _describe_tensors(call, earlier.signature, signature)
            if is_expected:  # Later calls are compared with the usual shapes, not with these.
                self._compiled[call.phase] = earlier._replace(state=now.state)
        elif earlier is not None:
            reason, is_expected = _describe_python(earlier, now, graph_break, known_cause), False
        if compiles > 1:
            reason += f" (graph breaks make it {compiles} graphs)"
        if compiles:  # Otherwise an earlier run in this process compiled it.
            step.stats.note_graph(step.name, call.number, reason, is_expected, compiles, seconds)


def _describe_tensors(call: Call, earlier: Signature, now: Signature) -> tuple[str, bool]:
    """How the tensors among the arguments differ, and whether the caller expected that."""
    old, new = earlier.tensors, now.tensors
    causes = [f"{name} is {'new' if name in new else 'gone'}" for name in sorted(old.keys() ^ new.keys())]
    for name in (name for name in new if name in old):
        pairs = zip(old[name], new[name], strict=True)
        causes += [f"{name} changed from {was} to {value}" for was, value in pairs if was != value]
    reason = "; ".join(causes[:3])
    if any(name not in old or old[name][1:] != kind[1:] for name, kind in new.items()):
        return reason, False
    shapes = ((kind[0], new[name][0] if name in new else None) for name, kind in old.items())
    reshapings: list[Reshaping] = [(was, shape) for was, shape in shapes if was != shape]
    if expected := call.why_expected(reshapings):
        return f"{expected}: {reason}", True
    if any(shape and was[1:] != shape[1:] for was, shape in reshapings):
        return f"{reason}. {call.length_hint}", False
    return reason, False


def _changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [
        f"{name} changed from {old[name]} to {now}" for name, now in new.items() if old.get(name, now) != now
    ]


def _describe_python(earlier: _Compiled, now: _Compiled, graph_break: str | None, known: str | None) -> str:
    causes = [*_changes(earlier.signature.values, now.signature.values), *_changes(earlier.state, now.state)]
    del causes[3:]
    if graph_break:
        causes.insert(0, f"the graph depends on a value that {graph_break} reads from the device")
    if cause := known or now.calls.difference_from(earlier.calls):
        causes.append(cause)
    return "; ".join(causes) or (
        f"from {now.calls.first_line} on it makes the same calls, but keeps other tensors, or finds state "
        "that an earlier step made. Make such state before the first step"
    )
