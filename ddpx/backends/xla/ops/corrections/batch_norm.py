"""Batch normalization, from which torch_xla also builds layer, group and instance normalization.

torch_xla's own keeps the biased variance as the running one, takes the variance as E[x²] - E[x]², which
cancels when the mean is large, cannot run backward in evaluation mode, and confuses mixed types.
"""

from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.runtime.overrides import Override, widen

aten = torch.ops.aten


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return torch.view_copy(values.to(x.dtype), [x.shape[1], *[1] * (x.dim() - 2)])


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _update_running(running: Tensor | None, current: Tensor, momentum: float) -> None:
    if running is not None:
        running.copy_(running.to(current.dtype) * (1 - momentum) + current * momentum)


def _forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    running_mean, running_var, training, momentum, eps = rest
    if x.numel() == 0:
        return NotImplemented
    wide = x.to(widen(x.dtype))
    mean = wide.mean(_other_dims(x)) if training else running_mean
    centered = wide - _along_channels(mean, wide)
    variance = (centered * centered).mean(_other_dims(x)) if training else running_var.to(wide.dtype)
    inverse_std = (variance + eps).rsqrt()
    out = centered * _along_channels(inverse_std if weight is None else inverse_std * weight, wide)
    out = (out if bias is None else out + _along_channels(bias, wide)).to(x.dtype)
    if not training:
        return out, wide.new_empty(0), wide.new_empty(0)
    _update_running(running_mean, mean, momentum)
    if running_var is not None:
        count = x.numel() // x.shape[1]
        _update_running(running_var, variance * count / (count - 1), momentum)
    return out, mean, inverse_std


def _backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor | None, ...]:
    running_mean, running_var, mean, inverse_std, training, eps, wanted = rest
    if x.numel() == 0:
        return NotImplemented
    wide, grad = x.to(widen(x.dtype)), grad.to(widen(x.dtype))
    if not training:
        mean, inverse_std = running_mean, (running_var.to(wide.dtype) + eps).rsqrt()
    normalized = (wide - _along_channels(mean, wide)) * _along_channels(inverse_std, wide)
    grad_bias, grad_weight = grad.sum(_other_dims(x)), (grad * normalized).sum(_other_dims(x))
    if training:
        count = x.numel() // x.shape[1]
        grad = grad - _along_channels(grad_bias / count, wide)
        grad = grad - normalized * _along_channels(grad_weight / count, wide)
    grad_x = grad * _along_channels(inverse_std if weight is None else inverse_std * weight, wide)
    dtype = (x if weight is None else weight).dtype
    results = grad_x.to(x.dtype), grad_weight.to(dtype), grad_bias.to(dtype)
    return tuple(result if keep else None for result, keep in zip(results, wanted, strict=True))


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *_: Any
) -> Tensor:
    """Batch norm refuses an empty batch, and group norm does not."""
    if x.numel() or x.dim() < 2:
        return NotImplemented
    return sum((part.sum() for part in (weight, bias) if part is not None), x.clone())


def _with_visible_writes(stock: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    """The operator's schema hides its writes to the running statistics, so their views would miss them."""
    running, (training, *options) = rest[:2], rest[2:]
    if not training:
        return stock(x, weight, bias, *rest)
    copies = [None if each is None else each.detach().clone() for each in running]
    results = stock(x, weight, bias, *copies, training, *options)
    for each, updated in zip(running, copies, strict=True):
        if each is not None:
            with torch.autograd._unsafe_preserve_version_counter(each):  # As in eager.
                each.detach().copy_(updated)
    return results


OVERRIDES = (
    Override(aten.native_batch_norm.default, "AutogradXLA", _with_visible_writes, takes_stock_kernel=True),
    Override(aten.group_norm.default, "AutogradXLA", _group_norm),
    Override(aten.native_batch_norm.default, "XLA", _forward),
    Override(aten.native_batch_norm_backward.default, "XLA", _backward),
)
