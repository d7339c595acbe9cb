"""Convolution as a matrix product over unfolded windows, where that beats oneDNN.

oneDNN repacks the weights at every call, cannot write into XLA's buffer, and is slow to find the weights'
gradient. A window of one tap needs no unfolding, since channels-last maps are a matrix already.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels import blas
from ddpx.backends.xla.cpu_kernels.call import Shape, as_rows

# Unfolded at a time, so that the product reads them from the cache.
_CHUNK_ELEMENTS = 2**19


class Axis(NamedTuple):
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


def axes_of(x: Shape, weight: Shape, output: Shape, *geometry: Sequence[int]) -> tuple[Axis, ...]:
    """Describe each spatial axis, without the outer taps that only ever meet padding."""
    axes = []
    for size, taps, outputs, stride, padding, dilation in zip(
        x[2:], weight[2:], output[2:], *geometry, strict=True
    ):
        first = min(max(padding - (outputs - 1) * stride, 0) // dilation, taps - 1)
        last = min((size - 1 + padding) // dilation, taps - 1)
        before = padding - first * dilation
        axes.append(Axis(size, outputs, stride, dilation, before, first, last - first + 1))
    return tuple(axes)


def taps_in_use(weight: Tensor, axes: Sequence[Axis]) -> Tensor:
    for dim, axis in enumerate(axes, start=2):
        if axis.taps != weight.shape[dim]:
            weight = torch.slice_copy(weight, dim, axis.first_tap, axis.first_tap + axis.taps)
    return weight


def _is_padded(axes: Sequence[Axis]) -> bool:
    return any(axis.padded != axis.size for axis in axes)


def _canvas(x: Tensor, axes: Sequence[Axis]) -> tuple[Tensor, Tensor]:
    """Channels-last zeros with room for the padding, and the part of them that stands for `x`."""
    canvas = x.new_zeros(len(x), *(axis.padded for axis in axes), x.shape[1])
    return canvas, canvas[:, *(slice(axis.before, axis.before + axis.size) for axis in axes)].movedim(-1, 1)


def _windows(canvas: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The input's windows, ordered by image, then position, tap and channel."""
    image, *steps, channel = canvas.stride()
    return canvas.as_strided(
        (len(canvas), *(axis.outputs for axis in axes), *(axis.taps for axis in axes), canvas.shape[-1]),
        (
            image,
            *(step * axis.stride for step, axis in zip(steps, axes, strict=True)),
            *(step * axis.dilation for step, axis in zip(steps, axes, strict=True)),
            channel,
        ),
    )


def _unfolded(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    if _is_pointwise(axes):
        return as_rows(x)
    canvas = x.movedim(1, -1)
    if _is_padded(axes):
        canvas, inside = _canvas(x, axes)
        inside.copy_(x)
    return _windows(canvas, axes).reshape(len(x) * math.prod(axis.outputs for axis in axes), -1)


def _as_matrix(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).reshape(len(weight), -1)


@functools.cache
def _is_pointwise(axes: Sequence[Axis]) -> bool:
    return not _is_padded(axes) and all(axis.taps == 1 and axis.outputs == axis.size for axis in axes)


def run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, axes: Sequence[Axis]) -> None:
    blas.multiply_and_add(_unfolded(x, axes), _as_matrix(weight).t(), bias, as_rows(out))


def run_input_gradient(grad: Tensor, weight: Tensor, grad_x: Tensor, axes: Sequence[Axis]) -> None:
    if _is_pointwise(axes):
        blas.multiply(as_rows(grad), _as_matrix(weight), as_rows(grad_x))
        return
    canvas, inside = _canvas(grad_x, axes) if _is_padded(axes) else (grad_x.zero_().movedim(1, -1), grad_x)
    windows = _windows(canvas, axes)
    rows, products = as_rows(grad), grad.new_empty(windows.shape)
    blas.multiply(rows, _as_matrix(weight), products.view(len(rows), -1))
    # Windows overlap, so they are added one tap at a time.
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        index: Any = (..., *tap, slice(None))
        windows[index].add_(products[index])
    grad_x.copy_(inside)


def run_weight_gradient(grad: Tensor, x: Tensor, grad_weight: Tensor, axes: Sequence[Axis]) -> None:
    if grad_weight[0, 0].numel() == 1:
        blas.multiply(as_rows(grad).t(), _unfolded(x, axes), grad_weight.flatten(1))
        return
    used = grad_weight[:, :, *(slice(axis.first_tap, axis.first_tap + axis.taps) for axis in axes)]
    if used.shape != grad_weight.shape:  # XLA would not vectorize the optimizer's loop around a padding.
        grad_weight.zero_()
    # Each chunk reads and writes the whole gradient, so none is smaller than that.
    images = max(_CHUNK_ELEMENTS, used.numel()) // (grad[0, 0].numel() * used[0].numel())
    total = grad.new_empty(len(used), used[0].numel())
    for start in range(0, len(x), images := max(images, 1)):
        chunk = slice(start, start + images)
        blas.multiply(as_rows(grad[chunk]).t(), _unfolded(x[chunk], axes), total, accumulate=start > 0)
    used.copy_(total.view(used.movedim(1, -1).shape).movedim(-1, 1))
