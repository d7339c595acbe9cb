"""Collectives that gradients flow through."""

from typing import Any

import torch

from ddpx.collectives.group import Group


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Group, label: str | None) -> torch.Tensor:
        ctx.group = group
        return group.all_gather(tensor, label)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.group.reduce_scatter(gradient), None, None


def all_gather(tensor: torch.Tensor, group: Group, label: str | None = None) -> torch.Tensor:
    """Stack the members' tensors. Each gets back the sum of all members' gradients for its part."""
    return _AllGather.apply(tensor, group, label)
