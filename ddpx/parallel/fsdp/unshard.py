"""Unshard a unit's weights at their first use, and reshard them when the unit's work is done.

A unit is a block, or a layer outside all blocks. Autograd saves no weight, only which one it was, so the
backward pass gathers it again. A weight that is used outside its unit is gathered alone, for that one use.
"""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ddpx import trace
from ddpx.parallel.fsdp.blocks import Forward
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.tensor import ShardedTensor, whole_gradient
from ddpx.patches import Changes
from ddpx.wrapper_tensor import WrapperTensor, has_strides

# The dtype in which matrices travel, if it is not their own.
Precision = torch.dtype | None


@dataclass(eq=False)
class Unit:
    name: str
    parameters: list[ShardedTensor]
    # The neighbouring blocks, of which one is gathered ahead.
    before: "Unit | None" = None
    after: "Unit | None" = None


def _units(model: nn.Module, blocks: list[nn.Module]) -> dict[nn.Module, Unit]:
    inside = {layer for block in blocks for layer in block.modules()}
    names, units = {module: name for name, module in model.named_modules()}, {}
    for module, name in names.items():
        is_leaf = module not in inside and next(module.children(), None) is None
        parameters: list[Any] = list(module.parameters()) if is_leaf or module in blocks else []
        if parameters:
            units[module] = Unit(name or "the model", parameters)
    for one, other in itertools.pairwise(units[block] for block in blocks if block in units):
        if one.name.rpartition(".")[0] == other.name.rpartition(".")[0]:
            one.after, other.before = other, one
    return units


def _first_tensor(value: Any) -> Tensor | None:
    tensors = (each for each in tree_leaves(value) if isinstance(each, Tensor) and each.is_xla)  # type: ignore[attr-defined]
    return next(tensors, None)


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _Work(NamedTuple):
    """The running unit, the input or gradient that started it, and the precision of its forward pass."""

    unit: Unit | None = None
    anchor: Tensor | None = None
    precision: Precision = None


def _autocast_dtype(parameter: Tensor) -> Precision:
    kind = parameter.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _lowered(parameter: Tensor, precision: Precision) -> torch.dtype:
    is_lowered = precision is not None and parameter.dtype == torch.float32 and parameter.dim() > 1
    return precision if precision and is_lowered else parameter.dtype


def _keep_apart() -> None:
    """Replaces `flatten_parameters`, which on CUDA joins a recurrent layer's weights in one buffer."""


class Unsharder:
    """Under autocast a unit's matrices travel in the lower precision. A use that is not known to round one
    anyway gets the exact values, if need be by a gather of its own."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], spec: ShardSpec, changes: Changes) -> None:
        self._spec, self._changes, self._hooked = spec, changes, set[Tensor]()
        self._work = _Work()
        # For each unit whose gather has begun, a function that waits for its whole weights.
        self._wholes: dict[Unit, Callable[[], dict[Tensor, Tensor]]] = {}
        self._needed_exact: set[Tensor] = set()
        self._arrived: dict[ShardedTensor, None] = {}
        self._averaging: tuple[list[ShardedTensor], Callable[[], list[Tensor]]] | None = None
        self._queued_for = -1
        self._outermost_pass: int | None = None
        self.addressed: list[Tensor] | None = None
        # Told of each gather before it is made, so that a rank with no batch can join it.
        self.announce: Callable[[Any], None] | None = None
        for module, unit in _units(model, blocks).items():
            changes.set(module, "forward", Forward(module, functools.partial(self._forward, unit)))
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                changes.set(module, "flatten_parameters", _keep_apart)

    # Gathering

    def whole(self, parameter: ShardedTensor, may_be_lowered: bool) -> Tensor:
        if parameter.requires_grad and parameter not in self._hooked:
            self._hooked.add(parameter)
            self._changes.callback(parameter.register_post_accumulate_grad_hook(self._on_gradient).remove)
        whole = self._whole(
            parameter, _lowered(parameter, _autocast_dtype(parameter) if may_be_lowered else None)
        )
        vars(whole)["gathered_from"] = parameter, parameter._version
        return whole

    def reshard(self) -> None:
        self._wholes.clear()

    def _whole(self, parameter: ShardedTensor, dtype: torch.dtype) -> Tensor:
        unit, is_exact = self._work.unit, dtype == parameter.dtype
        if unit is None or not any(each is parameter for each in unit.parameters):
            if is_exact and self._spec.backend.prefers_host:
                if self.announce is not None:
                    self.announce(([parameter.label], None, parameter.label))
                return parameter.gathered()
            return self.begin_gathering([parameter], [dtype], parameter.label, None)()[0]
        if is_exact and not self._spec.backend.needs_static_program:
            self._needed_exact.add(parameter)
        self._unshard(unit, exact=parameter if is_exact else None)
        if unit.after and self._prefetches(unit) and not _is_in_backward():
            self._unshard(unit.after)
        wholes = self._wholes[unit]()
        if wholes[parameter].dtype not in (dtype, parameter.dtype):
            (wholes[parameter],) = self.begin_gathering(
                [parameter], [parameter.dtype], parameter.label, None
            )()
        return wholes[parameter].to(dtype)

    def _prefetches(self, unit: Unit) -> bool:
        """Whether to prefetch. Where a gather overlaps no work, an early one would only hold memory."""
        return self._spec.overlaps and unit.parameters[0].device.type == self._spec.backend.device.type

    def _unshard(self, unit: Unit, exact: ShardedTensor | None = None) -> None:
        if unit not in self._wholes:
            dtypes = [
                each.dtype
                if each is exact or each in self._needed_exact
                else _lowered(each, self._work.precision)
                for each in unit.parameters
            ]
            wait = self.begin_gathering(unit.parameters, dtypes, unit.name, self._work.anchor)
            self._wholes[unit] = _Once(lambda: dict(zip(unit.parameters, wait(), strict=True)))

    def begin_gathering(
        self, parameters: list[ShardedTensor], dtypes: list[torch.dtype], name: str, anchor: Tensor | None
    ) -> Callable[[], list[Tensor]]:
        if self.announce is not None:
            self.announce(([each.label for each in parameters], dtypes, name))
        shards = [parameter.local_shard() for parameter in parameters]
        with torch.no_grad(), torch.autocast(shards[0].device.type, enabled=False):
            if anchor is not None and anchor.device == shards[0].device:
                shards = self._spec.shard_group.transport.hold_back(anchor, shards)
            shards = [shard.to(dtype) for shard, dtype in zip(shards, dtypes, strict=True)]
            return self._spec.begin_gathering(shards, [tuple(each.shape) for each in parameters], name)

    def _reshard_all_but(self, *units: Unit | None) -> None:
        self._wholes = {unit: wholes for unit, wholes in self._wholes.items() if unit in units}

    # The forward pass

    def _forward(self, unit: Unit, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, is_recomputed, precision = self._work, _is_in_backward(), _autocast_dtype(unit.parameters[0])
        history = {id(each): each.grad_fn for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        if not is_recomputed:
            self._outermost_pass = None  # A backward pass that raised never reached its end.
        if not is_recomputed or outer.unit is not unit:
            self._work = _Work(unit, _first_tensor((args, kwargs)), precision)
        try:
            with self.saving_no_weights(), Changes() as changes:
                changes.set(self, "addressed", [])
                output = trace.call(forward, *args, **kwargs)
        finally:
            self._work = outer
            if is_recomputed:
                self._queue_the_end()
                self._reshard_all_but(outer.unit, unit, unit.before)
            else:
                self._reshard_all_but(outer.unit, unit.after)
        # An output that is only passed on, like T5's position bias, gets its gradient after this unit's work.
        for each in tree_leaves(output):
            if (
                isinstance(each, Tensor)
                and each.grad_fn is not None
                and each.grad_fn is not history.get(id(each))
            ):
                each.register_hook(functools.partial(self._begin_backward, unit, precision))
        return output

    @contextlib.contextmanager
    def saving_no_weights(self) -> Iterator[None]:
        # Under activation checkpointing nothing is saved, and its hooks must see every tensor.
        # torch.func forbids hooks, so there the weights stay until its backward pass.
        autograd = torch._C._autograd
        may_hook = (
            autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
            and not autograd._top_saved_tensors_default_hooks(False)
        )
        if not torch.is_grad_enabled() or not may_hook:
            yield
            return
        with torch.autograd.graph.saved_tensors_hooks(self.pack, lambda unpack: unpack()):
            yield

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        base = tensor if tensor._base is None else tensor._base
        if (origin := vars(base).get("gathered_from")) is None:
            kept = tensor if isinstance(tensor, WrapperTensor) else tensor.detach()
            return functools.partial(_unchanged, kept, kept._version)
        (parameter, version), dtype = origin, base.dtype
        if tensor is base:
            view: Any = Tensor.detach
        elif not has_strides(tensor):  # On XLA, where it also holds no memory.
            view = tensor._view_func_unsafe  # type: ignore[attr-defined]
        else:
            layout = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
            view = functools.partial(_strided, *layout)
        # A view or a cast keeps the data that it was made from, whatever is assigned to `data` later.
        shard, is_itself = parameter.shards["value"], tensor is base and dtype == parameter.dtype
        shape = parameter.whole_shape

        def unpack() -> Tensor:
            if is_itself or parameter.shards["value"] is shard:
                return view(self._whole(_unchanged(parameter, version), dtype))
            return view(parameter.spec.gather([shard], [shape], parameter.label)[0].to(dtype))

        return unpack

    # The backward pass

    def _begin_backward(self, unit: Unit, precision: Precision, gradient: Tensor) -> None:
        self._queue_the_end()
        if self._work.unit is not unit:
            self._reshard_all_but(unit, unit.before)
            self._work = _Work(unit, _first_tensor(gradient), precision)
            if unit.before and self._prefetches(unit):  # First, since the averaging waits for more.
                self._unshard(unit)
                self._unshard(unit.before)
            self._begin_averaging()

    def _on_gradient(self, parameter: Any) -> None:
        self._arrived[parameter] = None
        self._queue_the_end()

    def _queue_the_end(self) -> None:
        # By the pass's number, since one that raises runs no callbacks, and a reentrant one has its own.
        if self._queued_for != (number := torch._C._current_graph_task_id()):
            self._queued_for = number
            if self._outermost_pass is None:
                self._outermost_pass = number
            torch.autograd.Variable._execution_engine.queue_callback(
                functools.partial(self._end_pass, number)
            )

    def _end_pass(self, number: int) -> None:
        if self._outermost_pass in (number, None):
            self.finish_backward()
        else:  # A reentrant checkpoint's inner pass. What was prefetched is for the next one.
            self._work = _Work()
            self._begin_averaging()

    def finish_backward(self) -> None:
        self._work, self._outermost_pass = _Work(), None
        self.reshard()
        self._begin_averaging()
        self.finish_averaging()

    def _begin_averaging(self) -> None:
        """One unit's gradients travel while the next unit's are computed."""
        # `zero_grad` may have dropped those that a failed pass left.
        present = (each for each in self._arrived if whole_gradient(each) is not None)
        arrived, self._arrived = sorted(present, key=lambda each: each.label), {}
        if not arrived:
            return
        digest = hashlib.sha256(" ".join(each.label for each in arrived).encode()).hexdigest()[:8]
        name = f"the gradients of {arrived[0].label} and {len(arrived) - 1} more ({digest})"
        wholes: list[Any] = [whole_gradient(each, clear=True) for each in arrived]
        with torch.no_grad(), torch.autocast(arrived[0].device.type, enabled=False):
            wait = self._spec.begin_averaging(wholes, name)
        self.finish_averaging()
        self._averaging = arrived, wait
        if self._spec.backend.schedules_collectives or not self._spec.overlaps:
            self.finish_averaging()

    def finish_averaging(self) -> None:
        if self._averaging is None:
            return
        (parameters, wait), self._averaging = self._averaging, None
        with torch.no_grad(), torch.autocast(parameters[0].device.type, enabled=False):
            for parameter, shard in zip(parameters, wait(), strict=True):
                if (earlier := parameter.local_shard("grad")) is None:
                    parameter.shards["grad"] = shard
                else:
                    earlier.add_(shard)


class _Once:
    """Calls a function at most once, and then lets go of it and of the buffers that it holds."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function: Callable[[], Any] | None = function

    def __call__(self) -> Any:
        if self._function is not None:
            self._result, self._function = self._function(), None
        return self._result


def _strided(shape: Any, strides: Any, offset: Any, base: Tensor) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _unchanged(tensor: Any, version: int) -> Any:
    """Autograd's check for writes in place, which it skips for tensors that saving hooks handle."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation"
        )
    return tensor
