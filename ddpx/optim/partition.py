"""The part of each parameter that this rank updates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def _sum_of_squares(shards: Sequence[Tensor]) -> Tensor:
    real = [shard.abs() if shard.is_complex() else shard for shard in shards]
    dtype = torch.float64 if any(each.dtype == torch.float64 for each in real) else torch.float32
    return torch.stack(torch._foreach_norm(real, 2, dtype)).square().sum().float()


class ParameterPartition:
    """The whole parameter, since nothing is sharded. ZeRO and full sharding override these methods."""

    name = "Replication"
    is_sharded = False

    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        """Called with an optimizer's parameters before each of its updates."""

    def shape_of(self, parameter: Tensor) -> tuple[int, ...]:
        return tuple(parameter.shape)

    def shard_of(self, whole: Tensor) -> Tensor:
        return whole

    def gradient_of(self, parameter: nn.Parameter) -> Tensor:
        """This rank's shard of the averaged gradient."""
        assert parameter.grad is not None
        return parameter.grad

    def sum_over_shards(self, value: Tensor) -> Tensor:
        return value

    def are_gradients_finite(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        faults = torch.stack([(~self.gradient_of(each).isfinite()).any() for each in parameters]).any().int()
        return self.sum_over_shards(faults) == 0

    def gradient_norm(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        shards = [self.gradient_of(each).detach() for each in parameters]
        return self.sum_over_shards(_sum_of_squares(shards)).sqrt()

    def multiply_gradients(self, parameters: Sequence[nn.Parameter], factor: Tensor) -> None:
        for parameter in parameters:
            parameter.grad.detach().mul_(factor)  # type: ignore[union-attr]

    def clip(self, parameters: Sequence[nn.Parameter], limit: float, by_norm: bool) -> None:
        """Limit the global norm of the gradients, or else each element."""
        (nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_)(parameters, limit)

    def clip_shards(self, shards: list[Tensor], limit: float, by_norm: bool) -> None:
        if by_norm:
            scale = (limit / (self.sum_over_shards(_sum_of_squares(shards)).sqrt() + 1e-6)).clamp(max=1.0)
            for shard in shards:
                shard.mul_(scale.to(shard.dtype))
        else:
            for shard in shards:
                shard.clamp_(-limit, limit)

    def finish_update(self, shards: dict[nn.Parameter, Tensor]) -> dict[nn.Parameter, Tensor]:
        """The whole parameters, from this rank's updated shards."""
        return shards

    def state_to_keep(self, value: Tensor) -> Tensor:
        """This rank's shard of one whole tensor of optimizer state."""
        return value

    def state_to_save(self, value: Tensor, parameter: Tensor) -> Tensor:
        """The tensor for a checkpoint, from this rank's shard of state. Every rank must call this."""
        return value
