"""Convolutions of every kind. torch has checked the shapes, and made 1-D into 2-D, before they get here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.xla.cpu_kernels import unfolded
from ddpx.xla.cpu_kernels.call import call, fill, like, supported
from ddpx.xla.overrides import Override

aten = torch.ops.aten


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

    def unfolds(self, weight: Tensor, output_shape: Sequence[int]) -> bool:
        return not self.transposed and self.groups == 1 and unfolded.is_faster(weight.shape, output_shape)


def _run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: _Geometry) -> None:
    out.copy_(torch.convolution(x, weight, bias, *geometry))


def _run_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> None:
    *outputs, geometry = rest
    wanted = [output is not None for output in outputs]
    fill(outputs, aten.convolution_backward.default(grad, x, weight, [grad.shape[1]], *geometry, wanted))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if not supported(x, weight, bias):
        return NotImplemented
    geometry = _Geometry(*options)
    shape = geometry.output_shape(x, weight)
    if geometry.unfolds(weight, shape):
        return unfolded.forward(x, weight, bias, shape, *geometry[:3])
    return call(_run_forward, [x, weight, bias], [(shape, x.dtype)], geometry)[0]


def _backward(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    geometry, wanted = _Geometry(*options[:-1]), options[-1]
    if not supported(grad, x, weight) or not any(wanted):
        return NotImplemented
    outputs = [like(x, wanted[0]), like(weight, wanted[1]), ([grad.shape[1]], x.dtype) if wanted[2] else None]
    if geometry.unfolds(weight, grad.shape):
        return unfolded.backward(grad, x, weight, outputs, *geometry[:3])
    return tuple(call(_run_backward, [grad, x, weight], outputs, geometry))


OVERRIDES = (
    Override(aten.convolution_overrideable.default, "XLA", _forward),
    Override(aten.convolution_backward_overrideable.default, "XLA", _backward),
)
