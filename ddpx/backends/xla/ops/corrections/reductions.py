"""Reductions that torch_xla gets wrong for some arguments or values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten


def _norm(
    x: Tensor, p: float | None = 2, dim: Sequence[int] = (), keepdim: bool = False, **options: Any
) -> Tensor:
    """torch_xla's `norm` is 1 for an infinite order."""
    if p is None or not math.isinf(p):
        return NotImplemented
    return torch.linalg.vector_norm(x, p, dim or None, keepdim, **options)


def _vector_norm(
    x: Tensor, p: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """As with `min`, torch_xla starts from a finite number."""
    if p != -math.inf or not x.is_floating_point():
        return NotImplemented
    return x.to(dtype or x.dtype).abs().amin(dim or (), keepdim)


def _over_all_if_none(operator: Any, x: Tensor, dim: Any = None, *args: Any, **options: Any) -> Tensor:
    """Given an empty list of dimensions, torch_xla reduces none."""
    return operator(x, None, *args, **options) if dim == [] else NotImplemented


def _keeping_infinity(infinity: float, found: Tensor, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """torch_xla starts from the most extreme finite number, which so wins over an infinity."""
    if not x.is_floating_point() or x.dim() == 0:
        return found
    return found.masked_fill(~aten.any.dims(x != infinity, dims, keepdim), infinity)


def _extreme(infinity: float, stock: Callable[..., Tensor], x: Tensor) -> Tensor:
    return _keeping_infinity(infinity, stock(x), x, list(range(x.dim())), False)


def _extremes(
    infinity: float, stock: Callable[..., Tensor], x: Tensor, dim: Sequence[int] = (), keepdim: bool = False
) -> Tensor:
    """Given no dimensions, torch_xla reduces none."""
    dims = list(dim or range(x.dim()))
    return _keeping_infinity(infinity, stock(x, dims, keepdim), x, dims, keepdim)


def _extremes_and_places(
    infinity: float, stock: Callable[..., Any], x: Tensor, dim: int, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    values, places = stock(x, dim, keepdim)
    return _keeping_infinity(infinity, values, x, [dim], keepdim), _first_nan_or(places, x, dim, keepdim)


def _place_of_extreme(
    stock: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    return _first_nan_or(stock(x, dim, keepdim), x, dim, keepdim)


def _first_nan_or(places: Tensor, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """To eager PyTorch a NaN is both the largest and the smallest. torch_xla passes over it."""
    if not x.is_floating_point() or x.dim() == 0:
        return places
    is_nan = x.isnan()
    has_nan = aten.any.dims(is_nan, list(range(x.dim())) if dim is None else [dim], keepdim)
    return torch.where(has_nan, is_nan.to(torch.int32).argmax(dim, keepdim), places)


def _running_maximum(x: Tensor, dim: int) -> Tensor:
    reach, length = 1, x.shape[dim]
    while reach < length:
        earlier = [torch.slice_copy(x, dim, 0, reach), torch.slice_copy(x, dim, 0, length - reach)]
        x, reach = torch.maximum(x, torch.cat(earlier, dim)), 2 * reach
    return x


def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """torch_xla's does not compile for a long dimension, and names the first of equal values."""
    if x.numel() <= 1 or x.is_complex():
        return NotImplemented
    shape = [size if i == dim % x.dim() else 1 for i, size in enumerate(x.shape)]
    steps = torch.view_copy(torch.arange(x.size(dim), device=x.device), shape)
    values = _running_maximum(x.clone(), dim)
    return values, _running_maximum(steps * ((x == values) | (x != x)), dim)


def _max_pool(operator: Any, dims: int, stock: Any, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """torch_xla names no place in a window that holds only the type's least value, such as uint8's 0."""
    values, places = stock(x, *options)
    _, first_places = operator(torch.zeros(1, *x.shape[-dims:], device="cpu"), *options)
    return values, torch.where(places < math.prod(x.shape[-dims:]), places, first_places.to(x.device))


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    """torch_xla subtracts an infinite maximum from itself."""
    if not x.is_floating_point() or x.numel() == 0:
        return NotImplemented
    peak = x.amax(dim, keepdim=True)
    peak = peak.masked_fill(peak.abs() == math.inf, 0)
    total = (x - peak).exp().sum(dim, keepdim).log()
    return total + torch.view_copy(peak, total.shape)


def _count_nonzero(x: Tensor, dim: Any = None) -> Tensor:
    """torch_xla counts in the input's own type."""
    return (x != 0).sum(dim)


OVERRIDES = (
    *(
        Override(getattr(aten.norm, overload), "XLA", _norm)
        for overload in ("Scalar", "ScalarOpt_dtype", "ScalarOpt_dim", "ScalarOpt_dim_dtype")
    ),
    *(
        Override(operator, "XLA", partial(_over_all_if_none, operator))
        for operator in (aten.mean.default, aten.mean.dim)
    ),
    *(
        Override(operator, "XLA", partial(kernel, infinity), takes_stock_kernel=True)
        for infinity, single, several in ((-math.inf, aten.max, aten.amax), (math.inf, aten.min, aten.amin))
        for operator, kernel in (
            (single.default, _extreme),
            (single.dim, _extremes_and_places),
            (several.default, _extremes),
        )
    ),
    Override(aten.linalg_vector_norm.default, "XLA", _vector_norm),
    Override(aten.argmax.default, "XLA", _place_of_extreme, takes_stock_kernel=True),
    Override(aten.argmin.default, "XLA", _place_of_extreme, takes_stock_kernel=True),
    Override(aten.sum.dim_IntList, "XLA", partial(_over_all_if_none, aten.sum.dim_IntList)),
    Override(aten.cummax.default, "XLA", _cummax),
    *(
        Override(operator, "XLA", partial(_max_pool, operator, dims), takes_stock_kernel=True)
        for operator, dims in (
            (aten.max_pool2d_with_indices.default, 2),
            (aten.max_pool3d_with_indices.default, 3),
        )
    ),
    Override(aten.logsumexp.default, "XLA", _logsumexp),
    Override(aten.count_nonzero.default, "XLA", _count_nonzero),
    Override(aten.count_nonzero.dim_IntList, "XLA", _count_nonzero),
)
