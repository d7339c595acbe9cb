"""Batch normalization in training. Kernels find its sums. The rest is element-wise, so XLA fuses it with
the activation and the residual that follow.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import as_rows, call, like, supported
from ddpx.backends.xla.cpu_kernels.channels_last import from_last, to_last
from ddpx.backends.xla.runtime.overrides import Override, widen

aten = torch.ops.aten

_WIDEST_ROW = 2**11


@cache
def _fold(rows: int, channels: int) -> int:
    """How many rows to take as one. ATen adds row after row in float32, so fewer are faster and closer."""
    most = max(min(_WIDEST_ROW // channels, rows // 16), 1)
    return max(count for count in range(1, most + 1) if rows % count == 0)


def _folded(maps: Tensor) -> Tensor:
    rows = as_rows(maps)
    return rows.view(-1, _fold(*rows.shape) * maps.shape[1])


def _run_statistics(x: Tensor, momentum: Tensor, *arguments: Any) -> None:
    """The arithmetic on channels is done here too, since XLA would compile a kernel for each result."""
    running_mean, running_var, mean, inverse_std, new_mean, new_var, eps = arguments
    rows, count, share = _folded(x), x.numel() // x.shape[1], momentum.item()
    # The running statistics only give the type to compute in.
    running = mean.new_zeros(rows.shape[1])
    statistics = torch.batch_norm_update_stats(rows, running, running.clone(), 0)
    means, variances = (each.view(-1, len(mean)) for each in statistics)
    torch.mean(means, 0, out=mean)
    variance = variances.addcmul_(means.sub_(mean), means).mean(0)
    torch.rsqrt(variance + eps, out=inverse_std)
    if new_mean is not None:
        torch.add(running_mean * (1 - share), mean, alpha=share, out=new_mean)
    if new_var is not None:
        torch.add(running_var * (1 - share), variance, alpha=share * count / (count - 1), out=new_var)


def _run_sums(grad: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, *outputs: Tensor) -> None:
    """The gradients of the weight and of the bias."""
    rows = _folded(x)
    means = mean.repeat(rows.shape[1] // len(mean))
    ones = torch.ones_like(means)
    _, *sums = aten.native_batch_norm_backward.default(
        _folded(grad), rows, ones, None, None, means, ones, True, 0.0, (False, True, True)
    )
    for output, partial_sums in zip(outputs, sums, strict=True):
        torch.sum(partial_sums.view(-1, len(mean)), 0, out=output)
    outputs[0].mul_(inverse_std)


def _forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weight, bias, running_mean, running_var, training, momentum, eps = arguments
    if not training or not supported(x) or x.numel() == x.shape[1]:
        return NotImplemented
    statistic = x.shape[1:2], (wide := widen(x.dtype))
    running = [None if each is None else each.to(wide) for each in (running_mean, running_var)]
    inputs = [x, torch.full((), momentum, dtype=wide, device=x.device), *running]
    outputs = [statistic, statistic, *map(like, running)]
    mean, inverse_std, *updated = call(_run_statistics, inputs, outputs, eps, maps=(1, 0), widens=False)
    out = (to_last(x).to(wide) - mean) * (inverse_std if weight is None else inverse_std * weight)
    out = from_last((out if bias is None else out + bias).to(x.dtype))
    for old, new in zip((running_mean, running_var), updated, strict=True):
        if old is not None:
            old.copy_(new)
    return out, mean, inverse_std


def _backward(grad: Tensor, x: Tensor, weight: Tensor | None, *arguments: Any) -> tuple[Tensor | None, ...]:
    _, _, mean, inverse_std, training, _, wanted = arguments
    if not training or not supported(x, grad) or (count := x.numel() // x.shape[1]) == 1:
        return NotImplemented
    statistic = x.shape[1:2], (wide := widen(x.dtype))
    inputs = [grad, x, mean, inverse_std]
    grad_weight, grad_bias = call(_run_sums, inputs, [statistic] * 2, maps=(2, 0), widens=False)
    # XLA fuses a product, but would compile a kernel for a quotient.
    grad_x = to_last(grad).to(wide) - grad_bias * (1 / count)
    grad_x = grad_x - (to_last(x).to(wide) - mean) * (grad_weight * inverse_std * (1 / count))
    grad_x = grad_x * (inverse_std if weight is None else inverse_std * weight)
    dtype = (x if weight is None else weight).dtype
    results = from_last(grad_x.to(x.dtype)), grad_weight.to(dtype), grad_bias.to(dtype)
    return tuple(result if keep else None for result, keep in zip(results, wanted, strict=True))


OVERRIDES = (
    Override(aten.native_batch_norm.default, "XLA", _forward),
    Override(aten.native_batch_norm_backward.default, "XLA", _backward),
)
