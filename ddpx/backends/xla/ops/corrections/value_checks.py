"""The operators for which eager PyTorch refuses some values, such as an index out of range, and XLA none."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ddpx.backends.xla.runtime.bad_values import Fault, require, require_range
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten
_is_checking = ContextVar("is_checking", default=True)


def _within(index: Tensor, size: int, from_end: bool = False) -> None:
    require_range(Fault.INDEX, index, -size if from_end else 0, size)


def _labels(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> None:
    require_range(Fault.LABEL, target, 0, x.shape[min(1, x.dim() - 1)], ignore_index)


def _tokens(table: Tensor, index: Tensor, *_: Any) -> None:
    require_range(Fault.TOKEN, index, 0, len(table))


def _along(x: Tensor, dim: int, index: Tensor, *_: Any, from_end: bool = False) -> None:
    _within(index, x.size(dim) if x.dim() else 1, from_end=from_end)


def _flat(x: Tensor, index: Tensor, *_: Any) -> None:
    _within(index, x.numel(), from_end=True)


def _unpooled(x: Tensor, index: Tensor, output_size: Sequence[int], *_: Any) -> None:
    _within(index, math.prod(output_size))


def _subscripts(x: Tensor, indexes: Sequence[Tensor | None], *_: Any) -> None:
    dim = 0
    for index in indexes:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()
            continue
        if index is not None:
            _within(index, x.size(dim), from_end=True)
        dim += 1


def _masked(x: Tensor, mask: Tensor, source: Tensor) -> None:
    needed = torch.expand_copy(mask, torch.broadcast_shapes(x.shape, mask.shape)).long().sum()
    require(Fault.MASK, needed <= source.numel())


def _cross_entropy(x: Tensor, target: Tensor, *_: Any) -> None:
    require(Fault.CROSS_ENTROPY, (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """For indexes of ddpx's own, whose check would only lengthen the graph."""
    before = _is_checking.set(False)
    try:
        yield
    finally:
        _is_checking.reset(before)


def unchecked_row(rows: Tensor, index: Tensor) -> Tensor:
    with unchecked():
        return torch.squeeze_copy(rows.index_select(0, index), 0)


def _checked(check: Callable[..., None], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)  # First, since it refuses wrong shapes and types.
    # torch's own derivatives reuse the indexes of the forward pass.
    if _is_checking.get() and isinstance(torch._C._current_autograd_node(), BackwardCFunction | None):
        check(*args)
    return result


# Functionalization turns the other in-place and `out=` forms into these.
_OPERATORS: dict[Callable[..., None], tuple[Any, ...]] = {
    _labels: (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default),
    _tokens: (aten.embedding.default, aten._embedding_bag_forward_only.default),
    _along: (
        aten.gather.default,
        aten.index_select.default,
        aten.index_add.default,
        aten.index_copy.default,
        aten.scatter.src,
        aten.scatter.value,
        aten.scatter.reduce,
        aten.scatter.value_reduce,
        aten.scatter_add.default,
        aten.scatter_reduce.two,
    ),
    partial(_along, from_end=True): (aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor),
    _flat: (aten.take.default, aten.put_.default),
    _unpooled: (aten.max_unpool2d.default, aten.max_unpool3d.default),
    _subscripts: (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default),
    _masked: (aten.masked_scatter.default,),
    _cross_entropy: (aten.binary_cross_entropy.default,),
}

OVERRIDES = tuple(
    Override(operator, "XLA", partial(_checked, check), takes_stock_kernel=True)
    for check, operators in _OPERATORS.items()
    for operator in operators
)
