"""Batch norm over the global batch."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ddpx.collectives import autograd
from ddpx.collectives.group import Group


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
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    others, by_channel = [0, *range(2, input.dim())], (-1, *[1] * (input.dim() - 2))
    # Means and variances, not sums of squares, which cancel badly. Ranks may have different batch sizes.
    own_mean = values.mean(others)
    own_variance = (values - own_mean.view(by_channel)).square().mean(others)
    own_count = torch.full_like(own_mean, input.numel() // input.shape[1])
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


class _SynchronizedForward(TorchFunctionMode):
    """Runs a layer's own `forward`, subclass or not, with only its call of `batch_norm` replaced."""

    def __init__(self, layer: _BatchNorm, group: Group) -> None:
        self.layer, self.group = layer, group

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch's SyncBatchNorm insists on CUDA.
        kind = _BatchNorm if isinstance(self.layer, nn.SyncBatchNorm) else type(self.layer)
        if not self.layer.training or self.group.size == 1:
            return kind.forward(self.layer, *args, **kwargs)
        with self:
            return kind.forward(self.layer, *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm:
            return _batch_norm(self.group, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def synchronize(module: nn.Module, group: Group, kind: type = _BatchNorm) -> None:
    """Make each layer of type `kind` in `module` normalize over all ranks' batches while it trains."""
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and isinstance(layer, kind):
            layer.forward = _SynchronizedForward(layer, group)  # type: ignore[method-assign]


def revert(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(vars(layer).get("forward"), _SynchronizedForward):
            del layer.forward
