"""Convolution as one matrix product, for layers whose weights outweigh their feature maps.

oneDNN repacks the weights at every call, which in the last stages of a network costs more than the
arithmetic. Here the weights stay as they are and the small feature maps move instead. The batch
becomes their innermost dimension, so that every copy runs over contiguous memory.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.xla.cpu_kernels.call import Shape, call
from ddpx.xla.host_call import Spec


class _Axis(NamedTuple):
    size: int
    outputs: int
    stride: int
    dilation: int
    before: int  # The padding that the first tap in use starts in.
    first_tap: int
    taps: int

    @property
    def padded(self) -> int:
        reach = (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return max(reach, self.before + self.size)


def is_faster(weight: Shape, output: Shape) -> bool:
    return output[0] * math.prod(output[2:]) <= 4 * weight[0]


def _axes(x: Shape, weight: Shape, output: Shape, *geometry: Sequence[int]) -> tuple[_Axis, ...]:
    """Describe each spatial axis, without the outer taps that only ever meet padding."""
    axes = []
    for size, taps, outputs, stride, padding, dilation in zip(
        x[2:], weight[2:], output[2:], *geometry, strict=True
    ):
        first = min(max(padding - (outputs - 1) * stride, 0) // dilation, taps - 1)
        last = min((size - 1 + padding) // dilation, taps - 1)
        before = padding - first * dilation
        axes.append(_Axis(size, outputs, stride, dilation, before, first, last - first + 1))
    return tuple(axes)


def _taps_in_use(weight: Tensor, axes: Sequence[_Axis]) -> Tensor:
    for dim, axis in enumerate(axes, start=2):
        if axis.taps != weight.shape[dim]:
            weight = torch.slice_copy(weight, dim, axis.first_tap, axis.first_tap + axis.taps)
    return weight


def _canvas(x: Tensor, axes: Sequence[_Axis]) -> tuple[Tensor, Tensor]:
    """Zeroed feature maps with their padding, as two views: the part that is `x`, and every window."""
    canvas = x.new_zeros(x.shape[1], *(axis.padded for axis in axes), x.shape[0])
    inside = canvas[:, *(slice(axis.before, axis.before + axis.size) for axis in axes)]
    channel, *steps, _ = canvas.stride()
    windows = canvas.as_strided(
        (x.shape[1], *(axis.taps for axis in axes), *(axis.outputs for axis in axes), x.shape[0]),
        (
            channel,
            *(step * axis.dilation for step, axis in zip(steps, axes, strict=True)),
            *(step * axis.stride for step, axis in zip(steps, axes, strict=True)),
            1,
        ),
    )
    return inside, windows


def _batch_last(x: Tensor) -> Tensor:
    # ATen has a blocked kernel for transposing a matrix, but none for a general permutation.
    return x.flatten(1).t().contiguous().view(*x.shape[1:], -1)


def _batch_first(x: Tensor, out: Tensor) -> None:
    out.flatten(1).copy_(x.reshape(-1, out.shape[0]).t())


def _columns(x: Tensor, weight: Tensor, axes: Sequence[_Axis]) -> Tensor:
    inside, windows = _canvas(x, axes)
    inside.copy_(_batch_last(x))
    return windows.reshape(weight.numel() // weight.shape[0], -1)


def _run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, axes: Sequence[_Axis]) -> None:
    product = weight.flatten(1) @ _columns(x, weight, axes)
    if bias is not None:
        product += bias[:, None]
    _batch_first(product, out)


def _run_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    axes: Sequence[_Axis],
) -> None:
    rows = _batch_last(grad).flatten(1)
    if grad_bias is not None:
        torch.sum(rows, 1, out=grad_bias)
    if grad_weight is not None:
        torch.mm(rows, _columns(x, weight, axes).t(), out=grad_weight.flatten(1))
    if grad_x is not None:
        inside, windows = _canvas(x, axes)
        columns = (weight.flatten(1).t() @ rows).view(windows.shape)
        # Windows overlap, so they are added one tap at a time.
        for tap in itertools.product(*(range(axis.taps) for axis in axes)):
            index: Any = (slice(None), *tap)
            windows[index].add_(columns[index])
        _batch_first(inside, grad_x)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, *geometry: Sequence[int]) -> Tensor:
    """Trace the convolution. `geometry` is its stride, padding and dilation."""
    axes = _axes(x.shape, weight.shape, shape, *geometry)
    return call(_run_forward, [x, _taps_in_use(weight, axes), bias], [(shape, x.dtype)], axes)[0]


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, outputs: Sequence[Spec | None], *geometry: Sequence[int]
) -> tuple[Tensor | None, ...]:
    """Trace those gradients of the input, the weight and the bias that `outputs` asks for."""
    axes = _axes(x.shape, weight.shape, grad.shape, *geometry)
    used = _taps_in_use(weight, axes)
    specs = [outputs[0], outputs[1] and (used.shape, used.dtype), outputs[2]]
    grad_x, grad_weight, grad_bias = call(_run_backward, [grad, x, used], specs, axes)
    if grad_weight is not None and used is not weight:
        margins = []
        for axis, taps in zip(reversed(axes), reversed(weight.shape), strict=False):
            margins += [axis.first_tap, taps - axis.first_tap - axis.taps]
        grad_weight = torch.constant_pad_nd(grad_weight, margins)
    return grad_x, grad_weight, grad_bias
