"""Nearest and bilinear resizing of images, one axis at a time, by looking up rows.

torch_xla's own ignores `scale_factor` where the size was rounded, has no gradient but on a TPU, and there
is a call into libtpu that nothing else can check. Eager PyTorch itself says which rows, with what weights.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.ops.corrections.host import on_host
from ddpx.backends.xla.ops.corrections.value_checks import unchecked
from ddpx.backends.xla.runtime.overrides import Override, widen

aten = torch.ops.aten
# For each result, a row to read and its weight, which None leaves at 1.
Term = tuple[Tensor, Tensor | None]


def _terms(
    old: int, new: int, dtype: torch.dtype, aligns_corners: bool | None, scale: float | None
) -> list[Term]:
    """`aligns_corners` is None for the nearest row."""
    ramp = torch.arange(old, dtype=dtype, device="cpu").view(1, 1, 1, old)
    if aligns_corners is None:
        return [(aten.upsample_nearest2d(ramp, [1, new], None, scale).flatten().long(), None)]
    places = aten.upsample_bilinear2d(ramp, [1, new], aligns_corners, None, scale).flatten()
    below = places.floor().long().clamp(max=old - 1)
    return [(below, 1 - (places - below)), ((below + 1).clamp(max=old - 1), places - below)]


def _weighted(x: Tensor, dim: int, weights: Tensor | None) -> Tensor:
    return x if weights is None else x * weights.view(-1, *[1] * (3 - dim)).to(x.device)


def _axes(
    old: Sequence[int], new: Sequence[int], options: Sequence[Any], is_linear: bool, dtype: torch.dtype
) -> Any:
    padded: list[Any] = [*([] if is_linear else [None]), *options, None, None]
    aligns_corners, *scales = padded
    return [(dim, _terms(old[dim], new[dim - 2], dtype, aligns_corners, scales[dim - 2])) for dim in (2, 3)]


def _forward(operator: Any, is_linear: bool, x: Tensor, size: Sequence[int], *options: Any) -> Tensor:
    if x.dim() != 4 or not x.numel() or min(size) < 1 or (is_linear and not x.is_floating_point()):
        return on_host(operator, x, size, *options)
    dtype = torch.promote_types(x.dtype, torch.float32)
    result = x.to(dtype) if is_linear else x
    for dim, terms in _axes(x.shape, size, options, is_linear, dtype):
        with unchecked():
            parts = [
                _weighted(result.index_select(dim, rows.to(x.device)), dim, weights)
                for rows, weights in terms
            ]
        result = functools.reduce(torch.add, parts)
    return result.to(x.dtype)


def _backward(
    is_linear: bool, grad: Tensor, size: Sequence[int], shape: Sequence[int], *options: Any
) -> Tensor:
    result = grad.to(widen(grad.dtype))
    for dim, terms in _axes(shape, size, options, is_linear, result.dtype):
        total = result.new_zeros(
            [shape[dim] if i == dim else length for i, length in enumerate(result.shape)]
        )
        for rows, weights in terms:
            with unchecked():
                total = total.index_add(dim, rows.to(grad.device), _weighted(result, dim, weights))
        result = total
    return result.to(grad.dtype)


OVERRIDES = tuple(
    override
    for forward, backward, is_linear in (
        (aten.upsample_nearest2d.default, aten.upsample_nearest2d_backward.default, False),
        (aten.upsample_bilinear2d.default, aten.upsample_bilinear2d_backward.default, True),
    )
    for override in (
        Override(forward, "XLA", functools.partial(_forward, forward, is_linear)),
        Override(backward, "XLA", functools.partial(_backward, is_linear)),
    )
)
