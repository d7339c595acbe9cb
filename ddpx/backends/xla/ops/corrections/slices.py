"""Subscripts that torch_xla refuses, or for which it causes a graph break."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.runtime.overrides import Override
from ddpx.errors import DDPXError

aten = torch.ops.aten
_wants_sums = ContextVar("wants_sums", default=False)


def _slice(
    stock: Callable[..., Tensor], x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    """torch_xla raises for `x[-n:]` where `x` is shorter than `n`."""
    start, end = (None if bound is None else max(bound, -x.size(dim)) for bound in (start, end))
    return stock(x, dim, start, end, step)


def _write_to_slice(
    stock: Callable[..., Tensor], x: Tensor, values: Tensor, *bounds: Any, **named: Any
) -> Tensor:
    return _slice(lambda x, *clamped: stock(x, values, *clamped), x, *bounds, **named)


def _put_by_mask(
    x: Tensor, indexes: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any, **__: Any
) -> Tensor:
    """`x[mask] = value`, for one value that all the places get. torch_xla would count the places first."""
    given = [(dim, index) for dim, index in enumerate(indexes) if index is not None]
    if len(given) != 1 or given[0][1].dtype != torch.bool or accumulate or values.dtype != x.dtype:
        return NotImplemented
    ((first, mask),) = given
    rest = x.shape[first + mask.dim() :]
    is_one_value = values.dim() <= len(rest) or (values.numel() == 1 and values.dim() <= len(rest) + 1)
    if mask.shape != x.shape[first : first + mask.dim()] or not mask.dim() or not is_one_value:
        return NotImplemented
    mask = mask.to(x.device).reshape(*mask.shape, *[1] * len(rest))
    return x.copy_(torch.where(mask, values.to(x.device), x))


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """A write through torch's view would zero all that lies outside the windows."""
    if not (-x.dim() <= dim < x.dim() and 0 < size <= x.shape[dim] and step > 0):
        return NotImplemented
    dim, count = dim % x.dim(), (x.shape[dim] - size) // step + 1
    step = size if count == 1 else step
    if step < size:
        return NotImplemented
    if count * step <= x.shape[dim]:
        rows = x.narrow(dim, 0, count * step).unflatten(dim, (count, step))
        return rows.narrow(dim + 1, 0, size).movedim(dim + 1, -1)
    shape, strides = list(x.shape), list(x.stride())
    shape[dim], strides[dim] = count, step * x.stride(dim)
    return x.as_strided([*shape, size], [*strides, x.stride(dim)], x.storage_offset())


def _called_for_its_sums(stock: Callable[..., Tensor], *args: Any) -> Tensor:
    """A backward pass or `istft` calls `unfold_backward` from above autograd."""
    token = _wants_sums.set(True)
    try:
        return stock(*args)
    finally:
        _wants_sums.reset(token)


def _unfold_backward(windows: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    """Any other call is torch taking a write through the view back to its base."""
    if step < size and not _wants_sums.get():
        raise DDPXError("XLA cannot write through the overlapping windows of `unfold`. Clone them first.")
    return NotImplemented


OVERRIDES = (
    Override(aten.unfold.default, "AutogradXLA", _unfold),
    Override(aten.unfold_backward.default, "AutogradXLA", _called_for_its_sums, takes_stock_kernel=True),
    Override(aten.unfold_backward.default, "XLA", _unfold_backward),
    Override(aten.slice_copy.Tensor, "XLA", _slice, takes_stock_kernel=True),
    Override(aten.slice_scatter.default, "XLA", _write_to_slice, takes_stock_kernel=True),
    Override(aten.index_put_.default, "AutogradXLA", _put_by_mask),
)
