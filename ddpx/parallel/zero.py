"""ZeRO: each rank keeps, and updates, one shard of every parameter's gradient and optimizer state.

Every parameter is sharded as a flat vector. So all ranks trace the same update, and parameter groups need no
special care.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ddpx.errors import DDPXError
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.sharding import ShardingStrategy, Staleness, begin_sending


class _ShardedGradient(torch.Tensor):
    """Stands in for `parameter.grad` while ranks hold only shards. Any use gathers the real values."""

    sharding: "ZeroSharding"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(value, cls):
                value.sharding.gather_gradients()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class ZeroSharding(ShardingStrategy):
    """The parameters of optimizers that do not use this partition stay replicated."""

    name = "ZeRO"
    is_sharded = True

    def __init__(self, replicated: ShardingStrategy, group_size: int | None) -> None:
        vars(self).update(vars(replicated))
        self.spec = ShardSpec(self.group, group_size, "group_size")
        self._sharded: set[nn.Parameter] = set()
        self._gradients: dict[nn.Parameter, torch.Tensor] = {}

    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        if not self._sharded.issuperset(parameters):
            if ignored := [self.ignored[each] for each in parameters if each in self.ignored]:
                raise DDPXError(
                    f"ZeRO cannot shard {ignored[0]}, which is each rank's own, since "
                    "_ddp_params_and_buffers_to_ignore names it. Turn ZeRO off."
                )
            if not set(self.parameters.values()).issuperset(parameters):
                raise DDPXError("ZeRO needs every parameter of the optimizer to belong to the model.")
            self._sharded.update(parameters)

    def shape_of(self, parameter: torch.Tensor) -> tuple[int, ...]:
        return self.spec.chunking((parameter.numel(),)).shard_shape

    def shard_of(self, whole: torch.Tensor) -> torch.Tensor:
        return self.spec.own_shard(whole.detach().reshape(-1))

    def gradient_of(self, parameter: nn.Parameter) -> torch.Tensor:
        if isinstance(parameter.grad, _ShardedGradient):
            return self._gradients[parameter]
        return self.shard_of(super().gradient_of(parameter))

    def sum_over_shards(self, value: torch.Tensor) -> torch.Tensor:
        return self.spec.shard_group.all_reduce(value)

    def begin_reducing(
        self, parameters: list[nn.Parameter], in_background: bool, keep_whole: bool
    ) -> Callable[[Staleness], None]:
        whole = [parameter for parameter in parameters if keep_whole or parameter not in self._sharded]
        sharded = [parameter for parameter in parameters if parameter in self._sharded and not keep_whole]
        finishers = [super().begin_reducing(whole, in_background, keep_whole)] if whole else []
        finishers += [self._begin_scattering(sharded, in_background)] if sharded else []

        def finish(staleness: Staleness) -> None:
            for each in finishers:
                each(staleness)

        return finish

    def _begin_scattering(
        self, parameters: list[nn.Parameter], in_background: bool
    ) -> Callable[[Staleness], None]:
        def send(gradients: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
            with torch._C.DisableTorchFunctionSubclass():
                rows = torch.cat([self.spec.to_rows(each.reshape(-1)) for each in gradients], 1)
            sent = rows.to(self.compression or rows.dtype)
            return self.spec.shard_group.begin_reducing("reduce_scatter", sent, in_background=in_background)

        total, dtype = begin_sending(send, parameters), parameters[0].dtype

        def finish(staleness: Staleness) -> None:
            shards = self.backend.split(
                self.spec.replicate_group.all_reduce(total(staleness)), list(map(self.shape_of, parameters))
            )
            ranks = shards[0].new_full((), self.group.size, dtype=dtype)
            for parameter, shard in zip(parameters, shards, strict=True):
                shard = shard.to(dtype) / ranks
                # A further backward pass adds to the stand-in, which starts at zero.
                is_further = isinstance(parameter.grad, _ShardedGradient)
                self._gradients[parameter] = self._gradients[parameter] + shard if is_further else shard
                stand_in = torch.zeros_like(parameter)
                stand_in.__class__, stand_in.sharding = _ShardedGradient, self  # type: ignore[attr-defined]
                parameter.grad = stand_in

        return finish

    def gather_gradients(self) -> None:
        shards = {p: shard for p, shard in self._gradients.items() if isinstance(p.grad, _ShardedGradient)}
        self._gradients.clear()
        for parameter, whole in self._gather(shards).items():
            gradient: Any = parameter.grad
            gradient.__class__ = torch.Tensor
            del gradient.sharding
            gradient.add_(whole)

    def multiply_gradients(self, parameters: Sequence[nn.Parameter], factor: torch.Tensor) -> None:
        for parameter in parameters:
            if isinstance(parameter.grad, _ShardedGradient):
                self._gradients[parameter].mul_(factor)
            else:
                super().multiply_gradients([parameter], factor)

    def clip(self, parameters: Sequence[nn.Parameter], limit: float, by_norm: bool) -> None:
        if not all(isinstance(parameter.grad, _ShardedGradient) for parameter in parameters):
            return super().clip(parameters, limit, by_norm)
        return self.clip_shards([self._gradients[parameter] for parameter in parameters], limit, by_norm)

    def finish_update(self, shards: dict[nn.Parameter, torch.Tensor]) -> dict[nn.Parameter, torch.Tensor]:
        for parameter in shards:
            self._gradients.pop(parameter, None)
            if isinstance(parameter.grad, _ShardedGradient):
                parameter.grad = None
        return self._gather(shards)

    def state_to_keep(self, value: torch.Tensor) -> torch.Tensor:
        return self.shard_of(self.backend.read([value])[0])

    def state_to_save(self, value: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        if value.shape != self.shape_of(parameter):
            return value
        label = f"gathering ZeRO state of shape {tuple(parameter.shape)} (every rank must call state_dict)"
        rows = self.spec.shard_group.all_gather(self.backend.read([value])[0], label)
        return self._unflattened(rows, parameter).clone()

    def _gather(self, shards: dict[nn.Parameter, torch.Tensor]) -> dict[nn.Parameter, torch.Tensor]:
        """Whole tensors from every rank's shards, with one all-gather a bucket."""
        whole: dict[nn.Parameter, torch.Tensor] = {}
        for bucket in self.buckets:
            if members := [parameter for parameter in bucket if parameter in shards]:
                rows = self.spec.shard_group.all_gather(
                    torch.cat([shards[parameter] for parameter in members])
                )
                pieces = rows.split([len(shards[parameter]) for parameter in members], 1)
                whole |= {p: self._unflattened(piece, p) for p, piece in zip(members, pieces, strict=True)}
        return whole

    def _unflattened(self, rows: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        return self.spec.from_rows(rows, (parameter.numel(),)).view(parameter.shape)
