"""Operators whose hash in torch_xla leaves an argument out: a second value gets the first one's graph."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.ops.corrections.host import on_host
from ddpx.backends.xla.runtime.overrides import Override, widen

aten = torch.ops.aten


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    tiles = x.reshape(math.prod(batch), channels // factor**2, factor, factor, height, width)
    return tiles.permute(0, 1, 4, 2, 5, 3).reshape(*batch, tiles.shape[1], height * factor, width * factor)


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device="cpu")
    differences = x.index_select(0, first.to(x.device)) - x.index_select(0, second.to(x.device))
    return torch.linalg.vector_norm(differences, p, 1)


def _celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(x > 0, x, ((x.to(widen(x.dtype)) / alpha).expm1() * alpha).to(x.dtype))


def _along_first(operator: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any) -> Tensor:
    """The dimension goes into transposes, whose hash has it."""
    if x.dim() < 2 or dim in (0, -x.dim()) or source.dim() != x.dim():
        return NotImplemented
    x, source = torch.transpose_copy(x, 0, dim), torch.transpose_copy(source, 0, dim)
    return torch.transpose_copy(operator(x, 0, index, source, **options), 0, dim)


def _average_pool(operator: Any, dims: int, x: Tensor, *options: Any) -> Tensor:
    """With `divisor_override`: the mean of a window's own elements, times their count, over the divisor."""
    if len(options) < 6 or options[5] is None:
        return NotImplemented
    if not x.is_floating_point():
        return on_host(operator, x, *options)
    *geometry, _, divisor = options
    wide = widen(x.dtype)
    factors = operator(torch.ones(1, *x.shape[-dims:], dtype=wide, device="cpu"), *geometry, False, divisor)
    return (operator(x.to(wide), *geometry, False) * factors.to(x.device)).to(x.dtype)


OVERRIDES = (
    Override(aten.pixel_shuffle.default, "AutogradXLA", _pixel_shuffle),
    Override(aten._pdist_forward.default, "XLA", _pdist),
    Override(aten.celu.default, "XLA", _celu),
    *(
        Override(operator, "XLA", partial(_along_first, operator))
        for operator in (aten.index_add.default, aten.index_copy.default)
    ),
    *(
        Override(operator, "XLA", partial(_average_pool, operator, dims))
        for operator, dims in ((aten.avg_pool2d.default, 2), (aten.avg_pool3d.default, 3))
    ),
)
