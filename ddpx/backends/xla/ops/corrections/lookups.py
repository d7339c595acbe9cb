"""Lookups by index that torch_xla gets wrong, or crashes on, for valid indexes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten
_MAX_MODE = 2


def _index_fill(stock: Any, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """torch_xla skips an index that counts from the end."""
    size = x.size(dim) if x.dim() else 1
    return stock(x, dim, torch.where((index < 0) & (index >= -size), index + size, index), value)


def _with_own_node(position: int, stock: Any, *args: Any, **options: Any) -> Tensor:
    """torch_xla aborts on an index that is one of an operator's several results, as those of `topk` are."""
    index = args[position]
    return stock(*args[:position], torch.view_copy(index, index.shape), *args[position + 1 :], **options)


def _embedding_bag(table: Tensor, index: Tensor, offsets: Tensor, *options: Any) -> Any:
    """Without gradients, torch_xla starts each bag's maximum from 0. With them, the host does the work."""
    is_max = len(options) > 1 and options[1] == _MAX_MODE
    return aten._embedding_bag(table, index, offsets, *options) if is_max else NotImplemented


OVERRIDES = (
    *(
        Override(operator, key, _index_fill, takes_stock_kernel=True)
        for operator, key in (
            (aten.index_fill_.int_Scalar, "XLA"),
            (aten.index_fill_.int_Tensor, "XLA"),
            # For the gradient of the value.
            (aten.index_fill.int_Tensor, "AutogradXLA"),
            (aten.index_fill_.int_Tensor, "AutogradXLA"),
        )
    ),
    *(
        Override(operator, "XLA", partial(_with_own_node, position), takes_stock_kernel=True)
        for operator, position in (
            (aten.embedding.default, 1),
            (aten.index_select.default, 2),
            (aten.index_add.default, 2),
            (aten.index_copy.default, 2),
        )
    ),
    Override(aten._embedding_bag_forward_only.default, "XLA", _embedding_bag),
)
