"""Interpolation, adaptive pooling, fold and unfold.

On the CPU torch_xla has no lowering for most of these or their gradients. It would cut the graph there.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ddpx.xla.cpu_kernels.call import call, like, supported
from ddpx.xla.overrides import Override

aten = torch.ops.aten

_MODES = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
_UNARY = (*(f"upsample_{mode}{end}" for mode in _MODES for end in ("", "_backward")), "im2col", "col2im")
_ADAPTIVE = ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")


def _run(x: Tensor, out: Tensor, name: str, options: tuple[Any, ...]) -> None:
    out.copy_(getattr(aten, name).default(x, *options))


def _run_adaptive_backward(grad: Tensor, grad_x: Tensor, name: str) -> None:
    # Of its second argument the kernel reads only the shape.
    grad_x.copy_(getattr(aten, name).default(grad, grad_x))


def _unary(name: str, x: Tensor, *options: Any) -> Tensor:
    if not supported(x):
        return NotImplemented
    shape = getattr(aten, name).default(torch.empty(x.shape, device="meta"), *options).shape
    return call(_run, [x], [(shape, x.dtype)], name, options)[0]


def _adaptive_backward(name: str, grad: Tensor, x: Tensor) -> Tensor:
    return call(_run_adaptive_backward, [grad], [like(x)], name)[0] if supported(grad, x) else NotImplemented


OVERRIDES = tuple(
    Override(getattr(aten, name).default, "XLA", functools.partial(kernel, name))
    for kernel, names in (
        (_unary, _UNARY + _ADAPTIVE),
        (_adaptive_backward, [f"{name}_backward" for name in _ADAPTIVE]),
    )
    for name in names
)
