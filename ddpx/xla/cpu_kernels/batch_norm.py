"""Batch normalization in training. In evaluation it is element-wise, which XLA does well."""

from typing import Any

import torch
from torch import Tensor

from ddpx.xla.corrections.batch_norm import update_running
from ddpx.xla.cpu_kernels.call import call, fill, like, supported
from ddpx.xla.overrides import Override, widen

aten = torch.ops.aten

_VECTOR = 8


def _vectorizable(x: Tensor) -> Tensor:
    """ATen vectorizes over the innermost dimension, and a feature map can be shorter than a vector."""
    if x.dim() == 4 and x.shape[2] * x.shape[3] < _VECTOR:
        return x.contiguous(memory_format=torch.channels_last)
    return x


def _run_forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> None:
    out, mean, inverse_std, variance, eps = rest
    # With a momentum of 1 the running variance comes back as the batch's own, unbiased.
    running = torch.zeros_like(mean), variance.zero_()
    results = torch.native_batch_norm(_vectorizable(x), weight, bias, *running, True, 1.0, eps)
    fill([out, mean, inverse_std], results)


def _run_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> None:
    mean, inverse_std, *outputs, eps = rest
    wanted = [output is not None for output in outputs]
    grad, x = _vectorizable(grad), _vectorizable(x)
    backward = aten.native_batch_norm_backward.default
    fill(outputs, backward(grad, x, weight, None, None, mean, inverse_std, True, eps, wanted))


def _forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weight, bias, running_mean, running_var, training, momentum, eps = arguments
    # With one value a channel, ATen's form leaves a rounding error where the result is exactly 0.
    if not training or not supported(x) or x.numel() == x.shape[1]:
        return NotImplemented
    statistic = (x.shape[1:2], widen(x.dtype))
    out, mean, inverse_std, variance = call(_run_forward, [x, weight, bias], [like(x), *[statistic] * 3], eps)
    update_running(running_mean, mean, momentum)
    update_running(running_var, variance, momentum)
    return out, mean, inverse_std


def _backward(grad: Tensor, x: Tensor, weight: Tensor | None, *arguments: Any) -> tuple[Tensor | None, ...]:
    _, _, mean, inverse_std, training, eps, wanted = arguments
    if not training or not supported(x):
        return NotImplemented
    outputs = [
        like(x, wanted[0]),
        like(weight, wanted[1]),
        like(mean if weight is None else weight, wanted[2]),
    ]
    return tuple(call(_run_backward, [grad, x, weight, mean, inverse_std], outputs, eps))


OVERRIDES = (
    Override(aten.native_batch_norm.default, "XLA", _forward),
    Override(aten.native_batch_norm_backward.default, "XLA", _backward),
)
