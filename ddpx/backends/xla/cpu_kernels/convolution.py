"""Convolutions of every kind. torch has checked the shapes, and made 1-D into 2-D, before they get here."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ddpx import flops
from ddpx.backends.xla.cpu_kernels import unfolded
from ddpx.backends.xla.cpu_kernels.call import as_rows, call, like, multiplies_in, supported
from ddpx.backends.xla.runtime.overrides import Override, widen

aten = torch.ops.aten

_GRADIENTS = aten.convolution_backward.default
# With fewer, unfolding copies runs that are too short.
_FEWEST_CHANNELS = 32
_MOST_UNFOLDED = 2**24
# oneDNN's fast kernel for a depthwise weight's gradient takes no wider one.
_WIDEST_STRIP = 3


class _Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def output_shape(self, x: Tensor, weight: Tensor) -> list[int]:
        sizes = []
        for i, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
            overhang = self.dilation[i] * (taps - 1) - 2 * self.padding[i]
            if self.transposed:
                sizes.append((size - 1) * self.stride[i] + overhang + self.output_padding[i] + 1)
            else:
                sizes.append((size - overhang - 1) // self.stride[i] + 1)
        channels = weight.shape[1] * self.groups if self.transposed else weight.shape[0]
        return [x.shape[0], channels, *sizes]

    def axes(self, x: Tensor, weight: Tensor) -> tuple[unfolded.Axis, ...] | None:
        """None if no part of this convolution should be unfolded."""
        if self.transposed or self.groups > 1:
            return None
        axes = unfolded.axes_of(x.shape, weight.shape, self.output_shape(x, weight), *self[:3])
        if all(axis.taps == 1 for axis in axes):
            return axes
        one_image = x.shape[1] * math.prod(axis.taps * axis.outputs for axis in axes)
        # Sums over taps and chunks would each be rounded to bfloat16.
        is_narrow = x.dtype != widen(x.dtype) and multiplies_in(x.dtype)
        return None if is_narrow or x.shape[1] < _FEWEST_CHANNELS or one_image > _MOST_UNFOLDED else axes


def _unfolds_maps(axes: Sequence[unfolded.Axis], x: Tensor, weight: Tensor) -> bool:
    """Whether to unfold for the output and the input's gradient too: if that is free, or maps are small."""
    positions = len(x) * math.prod(axis.outputs for axis in axes)
    return all(axis.taps == 1 for axis in axes) or 2 * positions <= len(weight)


def _run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: _Geometry) -> None:
    out.copy_(torch.convolution(x, weight, bias, *geometry))


def _run_weight_gradient(grad: Tensor, x: Tensor, grad_weight: Tensor, geometry: _Geometry) -> None:
    pieces = [(x, grad_weight)]
    is_depthwise = geometry.groups == x.shape[1] == grad.shape[1] > 1 and not geometry.transposed
    if is_depthwise and x.dim() == 4 and grad_weight.shape[3] > _WIDEST_STRIP and max(geometry.dilation) == 1:
        rows, columns = geometry.padding
        padded, reach = F.pad(x, (columns, columns, rows, rows)), (grad.shape[3] - 1) * geometry.stride[1]
        strips = zip(itertools.count(0, _WIDEST_STRIP), grad_weight.split(_WIDEST_STRIP, 3))
        pieces = [(padded.narrow(3, start, reach + strip.shape[3]), strip) for start, strip in strips]
        geometry = geometry._replace(padding=(0, 0))
    for maps, piece in pieces:
        piece.copy_(_GRADIENTS(grad, maps, piece, None, *geometry, (False, True, False))[1])


def _run_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> None:
    """Compute every gradient in one call, while `grad` is in the cache."""
    grad_x, grad_weight, grad_bias, geometry, axes, unfolds_maps = rest
    if grad_bias is not None:
        torch.sum(as_rows(grad), 0, out=grad_bias)
    if grad_weight is not None and axes:
        unfolded.run_weight_gradient(grad, x, grad_weight, axes)
    elif grad_weight is not None:
        _run_weight_gradient(grad, x, grad_weight, geometry)
    if grad_x is not None and unfolds_maps:
        unfolded.run_input_gradient(grad, weight, grad_x, axes)
    elif grad_x is not None:
        grad_x.copy_(_GRADIENTS(grad, x, weight, None, *geometry, (True, False, False))[0])


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if not supported(x, weight, bias):
        return NotImplemented
    geometry = _Geometry(*options)
    output = [(geometry.output_shape(x, weight), x.dtype)]
    count = flops.of_convolution(x.shape, output[0][0], weight.shape, geometry.transposed)
    on_maps = partial(call, maps=(1, 1), widens=not multiplies_in(x.dtype), flops=count)
    if (axes := geometry.axes(x, weight)) and _unfolds_maps(axes, x, weight):
        return on_maps(unfolded.run_forward, [x, unfolded.taps_in_use(weight, axes), bias], output, axes)[0]
    return on_maps(_run_forward, [x, weight, bias], output, geometry)[0]


def _backward(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    geometry, wanted = _Geometry(*options[:-1]), options[-1]
    if not supported(grad, x, weight) or not any(wanted):
        return NotImplemented
    axes = geometry.axes(x, weight)
    unfolds_maps = axes is not None and _unfolds_maps(axes, x, weight)
    gradients = call(
        _run_backward,
        [grad, x, unfolded.taps_in_use(weight, axes) if axes and unfolds_maps else weight],
        [like(x, wanted[0]), like(weight, wanted[1]), (grad.shape[1:2], x.dtype) if wanted[2] else None],
        *(geometry, axes, unfolds_maps),
        maps=(2, 1),
        flops=sum(wanted[:2]) * flops.of_convolution(x.shape, grad.shape, weight.shape, geometry.transposed),
        # oneDNN has no fast bfloat16 kernel for the gradient of a strided depthwise convolution.
        widens=not multiplies_in(x.dtype) or (weight.shape[1] == 1 and max(geometry.stride) > 1),
    )
    return tuple(gradients)


OVERRIDES = (
    Override(aten.convolution_overrideable.default, "XLA", _forward),
    Override(aten.convolution_backward_overrideable.default, "XLA", _backward),
)
