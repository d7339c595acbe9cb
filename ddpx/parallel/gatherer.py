"""When a sharded model's weights are whole: a unit's, from its first use until the unit's work is done.

A unit is a block, or a layer outside all blocks. Autograd saves no weight, only which one it was, so the
backward pass gathers it again. A weight that is used outside its unit is gathered alone, for that one use.
"""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ddpx import trace
from ddpx.collectives.sharded import Sharded, whole_gradient
from ddpx.collectives.shards import Shards
from ddpx.hollow import Hollow
from ddpx.parallel.blocks import Forward
from ddpx.patches import Changes

# Autocast gives these its own dtype. Any other operator gets a weight in the weight's.
_AUTOCAST_OPERATORS = ("linear", "conv", "matmul", "__matmul__", "addmm", "mm", "bmm", "multi_head_attention")
# The dtype in which matrices travel, if it is not their own.
Precision = torch.dtype | None


@dataclass(eq=False)
class Unit:
    name: str
    parameters: list[Sharded]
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


class Gatherer:
    def __init__(self, model: nn.Module, blocks: list[nn.Module], shards: Shards, changes: Changes) -> None:
        self._shards, self._changes, self._hooked = shards, changes, set[Tensor]()
        # The unit at work, and the tensor whose arrival set it to work.
        self._unit: Unit | None = None
        self._anchor: Tensor | None = None
        self._wholes: dict[tuple[Unit, Precision], dict[Tensor, Tensor]] = {}
        self._arrived: dict[Sharded, None] = {}
        self._queued_for = -1
        self.addressed: list[Tensor] | None = None
        # While it is a list, it takes a call that repeats each gather.
        self.record: list[Callable[[], Any]] | None = None
        for module, unit in _units(model, blocks).items():
            changes.set(module, "forward", Forward(module, functools.partial(self._forward, unit)))

    # Gathering

    def whole(self, parameter: Sharded, operator: str) -> Tensor:
        if parameter.requires_grad and parameter not in self._hooked:
            self._hooked.add(parameter)
            self._changes.callback(parameter.register_post_accumulate_grad_hook(self._on_gradient).remove)
        precision = self._precision(parameter)
        whole = self._whole(parameter, precision)
        whole = whole if operator.startswith(_AUTOCAST_OPERATORS) else whole.to(parameter.dtype)
        vars(whole)["gathered_from"] = parameter, precision, parameter._version
        return whole

    def forget(self) -> None:
        self._wholes.clear()

    def _precision(self, parameter: Tensor) -> Precision:
        kind = parameter.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def _whole(self, parameter: Sharded, precision: Precision) -> Tensor:
        unit = self._unit
        # In a region with autocast off, one exact weight is needed, and not the block's all over again.
        is_exception = precision is None and any(each is unit and lower for each, lower in self._wholes)
        if unit is None or is_exception or not any(each is parameter for each in unit.parameters):
            if precision is None and self._shards.backend.prefers_host:
                return parameter.gathered()
            return self._gather([parameter], precision, parameter.label, None)[0]
        self._fetch(unit, precision)
        if unit.after and self._is_ahead(unit) and not _is_in_backward():
            self._fetch(unit.after, precision)
        return self._wholes[unit, precision][parameter]

    def _is_ahead(self, unit: Unit) -> bool:
        """Where a gather overlaps no work, an early one would only hold memory."""
        return self._shards.holders.transport.overlaps and not unit.parameters[0].is_cpu

    def _fetch(self, unit: Unit, precision: Precision) -> None:
        if (unit, precision) not in self._wholes:
            wholes = self._gather(unit.parameters, precision, unit.name, self._anchor)
            self._wholes[unit, precision] = dict(zip(unit.parameters, wholes, strict=True))

    def _gather(
        self, parameters: list[Sharded], precision: Precision, name: str, anchor: Tensor | None
    ) -> list[Tensor]:
        if self.record is not None:
            self.record.append(functools.partial(self._gather, parameters, precision, name, None))
        parts = [parameter.part() for parameter in parameters]
        with torch.no_grad(), torch.autocast(parts[0].device.type, enabled=False):
            if anchor is not None and anchor.device == parts[0].device:
                parts = self._shards.holders.transport.hold_back(anchor, parts)
            parts = [
                part.to(precision) if precision and part.dtype == torch.float32 and each.dim() > 1 else part
                for part, each in zip(parts, parameters, strict=True)
            ]
            return self._shards.gather(parts, [tuple(each.shape) for each in parameters], name)

    def _keep_only(self, *units: Unit | None) -> None:
        self._wholes = {key: wholes for key, wholes in self._wholes.items() if key[0] in units}

    # The forward pass

    def _forward(self, unit: Unit, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, is_recomputed = (self._unit, self._anchor), _is_in_backward()
        if not is_recomputed or self._unit is not unit:
            self._unit, self._anchor = unit, _first_tensor((args, kwargs))
        try:
            with self.saving_no_weights(), Changes() as changes:
                changes.set(self, "addressed", [])
                output = trace.call(forward, *args, **kwargs)
        finally:
            self._unit, self._anchor = outer
            if is_recomputed:
                self._queue_the_end()
                self._keep_only(outer[0], unit, unit.before)
            else:
                self._keep_only(outer[0], unit.after)
        for each in tree_leaves(output):
            if isinstance(each, Tensor) and each.grad_fn is not None:
                each.register_hook(
                    functools.partial(self._begin_backward, unit, self._precision(unit.parameters[0]))
                )
        return output

    @contextlib.contextmanager
    def saving_no_weights(self) -> Iterator[None]:
        # Under activation checkpointing nothing is saved, and its hooks must see every tensor.
        if not torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(False):
            yield
            return
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()):
            yield

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        base = tensor if tensor._base is None else tensor._base
        if (origin := vars(base).get("gathered_from")) is None:
            kept = tensor if isinstance(tensor, Hollow) else tensor.detach()
            return functools.partial(_unchanged, kept, kept._version)
        (parameter, precision, version), dtype = origin, base.dtype
        if tensor is base:
            view: Any = Tensor.detach
        elif tensor.device.type == "xla":  # It has no strides to go by, and holds no memory.
            view = tensor._view_func_unsafe  # type: ignore[attr-defined]
        else:
            layout = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
            view = functools.partial(_strided, *layout)
        return lambda: view(self._whole(_unchanged(parameter, version), precision).to(dtype))

    # The backward pass

    def _begin_backward(self, unit: Unit, precision: Precision, gradient: Tensor) -> None:
        self._queue_the_end()
        if self._unit is not unit:
            self._keep_only(unit, unit.before)
            self._unit, self._anchor = unit, _first_tensor(gradient)
            if unit.before and self._is_ahead(unit):  # First, since the averaging waits for more.
                self._fetch(unit, precision)
                self._fetch(unit.before, precision)
            self._average()

    def _on_gradient(self, parameter: Any) -> None:
        self._arrived[parameter] = None
        self._queue_the_end()

    def _queue_the_end(self) -> None:
        # By the pass's number, since one that raises runs no callbacks, and a reentrant one has its own.
        if self._queued_for != (number := torch._C._current_graph_task_id()):
            self._queued_for = number
            torch.autograd.Variable._execution_engine.queue_callback(self.finish_backward)

    def finish_backward(self) -> None:
        self._unit = self._anchor = None
        self.forget()
        self._average()

    def _average(self) -> None:
        # `zero_grad` may have dropped those that a failed pass left.
        present = (each for each in self._arrived if whole_gradient(each) is not None)
        arrived, self._arrived = sorted(present, key=lambda each: each.label), {}
        if not arrived:
            return
        digest = hashlib.sha256(" ".join(each.label for each in arrived).encode()).hexdigest()[:8]
        name = f"the gradients of {arrived[0].label} and {len(arrived) - 1} more ({digest})"
        wholes: list[Any] = [whole_gradient(each, clear=True) for each in arrived]
        with torch.no_grad(), torch.autocast(arrived[0].device.type, enabled=False):
            for parameter, part in zip(arrived, self._shards.average(wholes, name), strict=True):
                if (earlier := parameter.part("grad")) is None:
                    parameter.parts["grad"] = part
                else:
                    earlier.add_(part)


def _strided(shape: Any, strides: Any, offset: Any, base: Tensor) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _unchanged(tensor: Any, version: int) -> Any:
    """Autograd leaves this check to whoever hooks its saving."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation"
        )
    return tensor
