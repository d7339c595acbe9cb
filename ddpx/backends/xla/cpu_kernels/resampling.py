"""Interpolation, adaptive pooling, fold and unfold, and the mirrored or repeated edges of feature maps.

On the CPU torch_xla has no lowering for most of these or their gradients. It would cause a graph break there.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import call, like, supported
from ddpx.backends.xla.cpu_kernels.channels_last import is_marked
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten

_MODES = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
_UNARY = (*(f"upsample_{mode}{end}" for mode in _MODES for end in ("", "_backward")), "im2col", "col2im")
_ADAPTIVE = ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
_PADS = ("reflection_pad2d", "replication_pad2d")


def _run(x: Tensor, out: Tensor, name: str, options: tuple[Any, ...]) -> None:
    out.copy_(getattr(aten, name).default(x, *options))


def _run_backward(grad: Tensor, grad_x: Tensor, name: str, options: tuple[Any, ...]) -> None:
    # Of its second argument the kernel reads only the shape and the layout.
    grad_x.copy_(getattr(aten, name).default(grad, grad_x, *options))


def _is_wanted(name: str, x: Tensor) -> bool:
    """XLA pads well enough, but would transpose feature maps to do it."""
    return is_marked(x) or not name.startswith(_PADS)


def _unary(name: str, x: Tensor, *options: Any) -> Tensor:
    if not supported(x) or not _is_wanted(name, x):
        return NotImplemented
    shape = getattr(aten, name).default(torch.empty(x.shape, device="meta"), *options).shape
    maps = (1, 1) if is_marked(x) and len(shape) == x.dim() else (0, 0)
    return call(_run, [x], [(shape, x.dtype)], name, options, maps=maps)[0]


def _backward(name: str, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if not supported(grad, x) or not _is_wanted(name, grad):
        return NotImplemented
    return call(_run_backward, [grad], [like(x)], name, options, maps=(1, 1) if is_marked(grad) else (0, 0))[
        0
    ]


OVERRIDES = tuple(
    Override(getattr(aten, name).default, "XLA", functools.partial(kernel, name))
    for kernel, names in (
        (_unary, _UNARY + _ADAPTIVE + _PADS),
        (_backward, [f"{name}_backward" for name in _ADAPTIVE + _PADS]),
    )
    for name in names
)
