"""The state of many small parameters in one buffer for each name.

A launch costs the host about 10 µs for each tensor that it writes, and the compiler a kernel. For a small
tensor that is more than the device takes to copy it.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ddpx import trace
from ddpx.backend import Backend
from ddpx.optim.rules import State
from ddpx.wrapper_tensor import WrapperTensor, needs_no_values, version_of

LARGEST_MEMBER, FEWEST_MEMBERS = 2**14, 16
# The time that XLA takes to compile a concatenation grows faster than its operands.
_MOST_MEMBERS = 32


class PackedEntry(WrapperTensor):
    """An entry of `optimizer.state` that is a span of a pack's buffer. Each use takes a new view of it."""

    whole: Tensor
    span: slice
    _backend: Backend

    def within(self, whole: Tensor) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return whole[self.span].view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_no_values(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        trace.prevent_replay("uses the optimizer's state. Do that in a hook outside the step")
        if func is Tensor.cpu:  # A slice on the device would be a graph to compile.
            return args[0].within(args[0]._backend.read([args[0].whole])[0]).clone()
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            func = Tensor.copy_
        args, kwargs = tree_map_only(cls, lambda entry: entry.within(entry.whole), (args, kwargs or {}))
        return func(*args, **kwargs)


class Pack:
    def __init__(self, states: dict[nn.Parameter, State], backend: Backend) -> None:
        """`states` are alike in their names and dtypes. Their entries of earlier packs move to this one."""
        first = next(iter(states.values()))
        self.shapes = {member: next(iter(state.values())).shape for member, state in states.items()}
        by_name = [on_host([state[name] for state in states.values()], backend) for name in first]
        flat = [torch.cat([value.reshape(-1) for value in values]) for values in by_name]
        self.buffers = dict(zip(first, backend.upload(flat), strict=True))
        ends = itertools.pairwise(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))
        self._spans, self._backend = dict(zip(states, itertools.starmap(slice, ends), strict=True)), backend
        self.entries = {
            member: {name: self._entry(member, name, state[name]) for name in first}
            for member, state in states.items()
        }

    def _entry(self, member: nn.Parameter, name: str, before: Tensor) -> Tensor:
        whole = self.buffers[name]
        entry = (
            before
            if isinstance(before, PackedEntry)
            else PackedEntry.shaped(self.shapes[member], whole.dtype, whole.device)
        )
        entry.whole, entry.span, entry._backend = whole, self._spans[member], self._backend
        return entry

    def runs(self, key: Callable[[nn.Parameter], Hashable]) -> Iterator[tuple[list[nn.Parameter], State]]:
        """Neighbours with the same key, and their slices of the buffers."""
        for _, run in itertools.groupby(self.entries, key):
            members = list(run)
            span = self._spans[members[0]].start, self._spans[members[-1]].stop
            yield members, {name: torch.slice_copy(whole, 0, *span) for name, whole in self.buffers.items()}


def divided(states: dict[nn.Parameter, State]) -> list[dict[nn.Parameter, State]]:
    members = list(states.items())
    return [dict(members[start : start + _MOST_MEMBERS]) for start in range(0, len(members), _MOST_MEMBERS)]


def on_host(values: list[Tensor], backend: Backend) -> list[Tensor]:
    """`backend.read`, for entries too. Each buffer is read once."""
    wholes = [value.whole if isinstance(value, PackedEntry) else value for value in values]
    distinct = {id(whole): whole for whole in wholes}
    read = dict(zip(distinct, backend.read(list(distinct.values())), strict=True))
    return [
        value.within(read[id(whole)]).clone() if isinstance(value, PackedEntry) else read[id(whole)]
        for value, whole in zip(values, wholes, strict=True)
    ]


def write(stored: Tensor, values: Tensor, backend: Backend) -> None:
    """`backend.write`, for entries too. It goes by way of the host, so that no graph is compiled for it."""
    if isinstance(stored, PackedEntry):
        (whole,) = backend.read([stored.whole])
        stored.within(whole).copy_(values)
        stored, values = stored.whole, whole
    backend.write(stored, values)


def stamp_of(stored: Tensor) -> Hashable:
    """Changes with each write to the tensor or the entry."""
    buffer = stored.whole if isinstance(stored, PackedEntry) else stored
    return id(buffer), version_of(buffer)
