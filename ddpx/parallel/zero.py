"""ZeRO's layout: each rank keeps, and updates, one slice of every parameter's gradient and state.

Every parameter is flattened, padded to a multiple of the group's size and cut into equal rows, one a
rank. So all ranks trace the same update, and parameter groups need no special care.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.parallel.buckets import unpack
from ddpx.runtime import xla
from ddpx.runtime.corrections.value_checks import unchecked_row


class _ShardedGradient(torch.Tensor):
    """Stands in for `parameter.grad` while ranks hold only shards. Any use gathers the real values."""

    sharding: "Sharding"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(value, cls):
                value.sharding.gather_gradients()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Sharding:
    def __init__(self, group: Group, group_size: int | None, buckets: list[list[nn.Parameter]]) -> None:
        self.size = group.size if group_size is None else group_size
        if (
            isinstance(self.size, bool)
            or not isinstance(self.size, int)
            or self.size < 1
            or group.size % self.size
        ):
            raise DDPXError(f"A ZeRO group size of {group_size!r} does not divide the {group.size} ranks.")
        grid = torch.arange(group.size, device="cpu").view(-1, self.size)
        self.group = group.subgroup(grid.tolist())
        self.parameters: set[nn.Parameter] = set()
        self._replicas = group.subgroup(grid.T.tolist())
        self._buckets = buckets
        # An input, not a constant: XLA's own collectives expect every rank to run the same program.
        (self._index,) = xla.upload([torch.tensor([self.group.index], dtype=torch.int32, device="cpu")])
        self._gradients: dict[nn.Parameter, torch.Tensor] = {}

    def add(self, parameters: Sequence[nn.Parameter]) -> None:
        if not self.parameters.issuperset(parameters):
            if not {parameter for bucket in self._buckets for parameter in bucket}.issuperset(parameters):
                raise DDPXError("ZeRO needs every parameter of the optimizer to belong to the model.")
            self.parameters.update(parameters)

    def shard_shape(self, parameter: torch.Tensor) -> tuple[int]:
        return (math.ceil(parameter.numel() / self.size),)

    def shard_of(self, whole: torch.Tensor) -> torch.Tensor:
        if xla.on_device(whole):
            return unchecked_row(self._rows(whole), self._index)
        return torch.select_copy(self._rows(whole), 0, self.group.index)

    def gradient_of(self, parameter: nn.Parameter) -> torch.Tensor:
        """This rank's shard of the averaged gradient."""
        assert parameter.grad is not None
        if isinstance(parameter.grad, _ShardedGradient):
            return self._gradients[parameter]
        return self.shard_of(parameter.grad)

    def holds_only_shards_of(self, parameters: Sequence[torch.Tensor]) -> bool:
        return bool(parameters) and all(isinstance(p.grad, _ShardedGradient) for p in parameters)

    def reduce_scatter(self, parameters: list[nn.Parameter], compression: torch.dtype | None) -> None:
        """Replace the gradients of one bucket with this rank's shards of their average."""
        with torch._C.DisableTorchFunctionSubclass():
            rows = torch.cat([self._rows(parameter.grad) for parameter in parameters], 1)  # type: ignore[arg-type]
            total = self.group.lazy().reduce_scatter(rows.to(compression or rows.dtype))
            total = self._replicas.lazy().all_reduce(total)
            shards = unpack(total, [self.shard_shape(parameter) for parameter in parameters])
            ranks = rows.new_full((), self.size * self._replicas.size)
            for parameter, shard in zip(parameters, shards, strict=True):
                shard = shard.to(rows.dtype) / ranks
                # A further backward pass adds to the stand-in, which starts at zero.
                is_further = isinstance(parameter.grad, _ShardedGradient)
                self._gradients[parameter] = self._gradients[parameter] + shard if is_further else shard
                stand_in = torch.zeros_like(parameter)
                stand_in.__class__, stand_in.sharding = _ShardedGradient, self  # type: ignore[attr-defined]
                parameter.grad = stand_in

    def gather_gradients(self) -> None:
        shards = {p: shard for p, shard in self._gradients.items() if isinstance(p.grad, _ShardedGradient)}
        self._gradients.clear()
        for parameter, whole in self.gather(shards).items():
            gradient: Any = parameter.grad
            gradient.__class__ = torch.Tensor
            del gradient.sharding
            gradient.add_(whole)

    def release_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        for parameter in parameters:
            if self._gradients.pop(parameter, None) is not None and isinstance(
                parameter.grad, _ShardedGradient
            ):
                parameter.grad = None

    def gather(self, shards: dict[nn.Parameter, torch.Tensor]) -> dict[nn.Parameter, torch.Tensor]:
        """Whole tensors from every rank's shards, with one all-gather a bucket."""
        whole: dict[nn.Parameter, torch.Tensor] = {}
        for bucket in self._buckets:
            if members := [parameter for parameter in bucket if parameter in shards]:
                rows = self.group.lazy().all_gather(torch.cat([shards[parameter] for parameter in members]))
                parts = rows.split([len(shards[parameter]) for parameter in members], 1)
                whole |= {p: _unpadded(part, p.shape) for p, part in zip(members, parts, strict=True)}
        return whole

    def gather_on_host(self, shard: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        label = f"gathering ZeRO state of shape {tuple(shape)} (every rank must call state_dict)"
        return _unpadded(self.group.all_gather(xla.download([shard])[0], label), shape).clone()

    def clip_by_norm(self, parameters: Sequence[nn.Parameter], max_norm: float) -> None:
        shards = [self._gradients[parameter] for parameter in parameters]
        squares = torch.stack([shard.float().square().sum() for shard in shards]).sum()
        scale = (max_norm / (self.group.lazy().all_reduce(squares).sqrt() + 1e-6)).clamp(max=1.0)
        for shard in shards:
            shard.mul_(scale.to(shard.dtype))

    def _rows(self, whole: torch.Tensor) -> torch.Tensor:
        flat = whole.detach().reshape(-1)
        if padding := -len(flat) % self.size:
            flat = torch.cat([flat, flat.new_zeros(padding)])
        return flat.view(self.size, len(flat) // self.size)


def _unpadded(rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return rows.reshape(-1)[: math.prod(shape)].view(shape)
