"""Batch norm over the global batch."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ddpx.collectives import autograd, process_group
from ddpx.collectives.group import Group
from ddpx.patches import Changes, Span, patch

__replay_scope__ = "observed"


def _batch_norm(
    group: Group,
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    if not training:  # As in a frozen layer.
        return nn.functional.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    others, by_channel = [0, *range(2, input.dim())], (-1, *[1] * (input.dim() - 2))
    # Means and variances, not sums of squares, which cancel badly. Ranks may have different batch sizes.
    count = input.numel() // input.shape[1]
    own_mean = values.mean(others) if count else values.sum(others)
    own_variance = (values - own_mean.view(by_channel)).square().mean(others) if count else own_mean
    own_count = torch.full_like(own_mean, count)
    means, variances, counts = autograd.all_gather(
        torch.stack([own_mean, own_variance, own_count]), group
    ).unbind(1)
    counts = counts.detach()
    total = counts.sum(0)
    mean = (means * counts).sum(0) / total
    variance = ((variances + (means - mean).square()) * counts).sum(0) / total
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.copy_(running_mean + momentum * (mean - running_mean))
            running_var.copy_(running_var + momentum * (variance * total / (total - 1) - running_var))
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    output = (values - mean.view(by_channel)) * scale.view(by_channel)
    return (output if bias is None else output + bias.view(by_channel)).to(input.dtype)


class _OverRanks(TorchFunctionMode):
    """Replaces only the call of `batch_norm`, so that all of a layer's own code runs."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.group.size == 1:
            return forward(*args, **kwargs)
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm:
            return _batch_norm(self.group, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@patch("`SyncBatchNorm.forward`", Span.RUN, "torch's own insists on CUDA. A subclass's calls it in turn")
def on_any_device(changes: Changes, everyone: Callable[[], Group]) -> None:
    def forward(layer: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
        if not layer.training:
            return _BatchNorm.forward(layer, input)
        members = process_group.members(layer.process_group, everyone())
        return _OverRanks(members).run(_BatchNorm.forward, layer, input)

    changes.set(nn.SyncBatchNorm, "forward", forward)


class _SynchronizedForward:
    def __init__(self, layer: _BatchNorm, group: Group) -> None:
        self.layer, self.group = layer, group
        self.before = vars(layer).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.before or MethodType(type(self.layer).forward, self.layer)
        if not self.layer.training:
            return forward(*args, **kwargs)
        return _OverRanks(self.group).run(forward, *args, **kwargs)


def synchronize(module: nn.Module, group: Group, kind: type = _BatchNorm) -> None:
    """Make the plain batch norm layers of type `kind` normalize over all ranks' batches while they train."""
    for layer in module.modules():
        if (
            isinstance(layer, _BatchNorm)
            and isinstance(layer, kind)
            and not isinstance(layer, nn.SyncBatchNorm)
        ):
            layer.forward = _SynchronizedForward(layer, group)  # type: ignore[method-assign]


def revert(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(forward := vars(layer).get("forward"), _SynchronizedForward):
            del layer.forward
            if forward.before is not None:
                layer.forward = forward.before
