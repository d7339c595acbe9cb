"""The reducer decides when gradients are averaged: bucket by bucket, and before `backward()` returns."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ddpx import trace
from ddpx.collectives.group import Group
from ddpx.parallel import replicas
from ddpx.parallel.sharding import ShardingStrategy, Staleness


class _Begun(NamedTuple):
    gradients: Any
    finish: Callable[[Staleness], None]


def _with_gradients(bucket: list[nn.Parameter]) -> list[nn.Parameter]:
    return [parameter for parameter in bucket if parameter.requires_grad and parameter.grad is not None]


def _versions(bucket: list[nn.Parameter]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return [(id(p.grad), p.grad._version) for p in _with_gradients(bucket)]  # type: ignore[union-attr]


def _call_if_alive(method: weakref.WeakMethod[Callable[[Any], None]], tensor: torch.Tensor) -> None:
    """A hook on a parameter must not keep the reducer of a discarded wrapper at work."""
    if (alive := method()) is not None:
        alive(tensor)


class Reducer:
    """Buckets leave in the order of the plan, whichever is ready first, so all ranks make the same calls.

    In a graph they are traced at the end, and the compiler starts each when it can. Otherwise each leaves
    as soon as the backward pass has filled it.
    """

    def __init__(self, sharding: ShardingStrategy, keep_whole: bool = False) -> None:
        self.sharding, self._keep_whole = sharding, keep_whole
        self._hooks: dict[nn.Parameter, RemovableHandle] = {}
        self._must_reduce = self._is_queued = self._is_due = False
        self._buffers_may_differ = True
        self._arrived: set[nn.Parameter] = set()
        self._awaited: set[nn.Parameter] | None = None
        self._begun: list[_Begun] = []

    def share_buffers(self, module: nn.Module, will_reduce: bool) -> None:
        """As in torch, only a forward pass that follows a synchronized one starts from rank 0's buffers."""
        if buffers := replicas.shared_buffers(module):
            trace.state(vars(self), "_buffers_may_differ")
            if self._buffers_may_differ:
                replicas.broadcast(buffers, self.sharding.group)
            self._buffers_may_differ = will_reduce

    def expect_backward(self, outputs: Iterable[Any], must_reduce: bool, is_certain: bool = False) -> None:
        """Unless `is_certain`, a pass that reaches no parameter, as `autograd.grad`'s, averages nothing."""
        self._start_over()
        self._must_reduce, self._is_due = must_reduce, is_certain
        on_output = functools.partial(_call_if_alive, weakref.WeakMethod(self._queue))
        on_gradient = functools.partial(_call_if_alive, weakref.WeakMethod(self._note_gradient))
        # Queue from the outputs where possible: a reentrant checkpoint's inner pass ends too early.
        for tensor in outputs:
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(on_output)
        for parameter in self.sharding.parameters.values() if self.sharding.group.size > 1 else ():
            if parameter.requires_grad and parameter not in self._hooks:
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(on_gradient)

    def expect_nothing(self) -> None:
        self._must_reduce = False

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def reduce(self) -> None:
        sharding = self.sharding
        if sharding.group.size == 1:
            return
        trace.state(vars(self), "sharding")
        trace.uses(sharding.buckets)
        sharding.account_for_unused()
        begun, self._begun = self._begun, []
        buckets = sharding.buckets[len(begun) :]
        if sharding.backend.schedules_collectives:
            for bucket in buckets:
                self._begin(bucket)(None)
            return
        # All are begun before any ends, since ranks may differ in how many they began early.
        begun += [_Begun(None, self._begin(bucket)) for bucket in buckets]
        stale = self._stale(begun)
        for number, each in enumerate(begun):
            each.finish(None if stale is None else (stale, number))

    def _stale(self, begun: list[_Begun]) -> set[int] | None:
        """The buckets that changed on any rank after they left, by a reentrant checkpoint or a hook."""
        sharding = self.sharding
        if len(begun) < 2 or sharding.find_unused_parameters:  # None can have left early.
            return None
        here = [
            each.gradients is not None and each.gradients != _versions(bucket)
            for bucket, each in zip(sharding.buckets, begun, strict=True)
        ]
        return trace.host_call(_on_any_rank, sharding.group, here)

    def _begin(self, bucket: list[nn.Parameter], in_background: bool = False) -> Callable[[Staleness], None]:
        members = _with_gradients(bucket)
        return self.sharding.begin_reducing(members, in_background, self._keep_whole) if members else _nothing

    def _start_over(self) -> None:
        self._is_queued = self._is_due = False
        self._arrived, self._awaited, self._begun = set(), None, []

    def _queue(self, _gradient: Any = None) -> None:
        if not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)

    def _note_gradient(self, parameter: nn.Parameter) -> None:
        self._is_due = True
        self._queue()
        sharding = self.sharding
        if not self._must_reduce or sharding.backend.schedules_collectives or sharding.find_unused_parameters:
            return
        self._arrived.add(parameter)
        # The last bucket has nothing left to overlap.
        while len(self._begun) < len(sharding.buckets) - 1:
            bucket = sharding.buckets[len(self._begun)]
            if self._awaited is None:
                self._awaited = {each for each in bucket if each.requires_grad} - self._arrived
            self._awaited.discard(parameter)
            if self._awaited:
                return
            self._begun.append(_Begun(_versions(bucket), self._begin(bucket, in_background=True)))
            self._awaited = None

    def _finish_backward(self) -> None:
        try:
            if self._is_due and self._must_reduce:
                self.reduce()
                self.sharding.backend.submit()
        finally:
            self._start_over()


def _on_any_rank(group: Group, flags: list[bool]) -> set[int]:
    with trace.tracing(None):  # A replay makes this call too, though it is a collective on the host.
        anywhere = group.all_reduce(torch.tensor(flags, device="cpu"), "max").tolist()
    return {number for number, flag in enumerate(anywhere) if flag}


def _nothing(staleness: Staleness) -> None:
    pass
