"""Keep feature maps with their channels innermost from one kernel to the next. ATen vectorizes over them.

The model sees them channels first, through a transposition. An operator on such a tensor transposes it back,
works, and transposes the result, and XLA cancels each pair. So a tensor's mark changes no value: it only
says that transposing it is free.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch_xla
from torch import Tensor

from ddpx.backends.xla.runtime.overrides import Override, operator_named

_MARK = "_lies_channels_last"
_ELEMENTWISE = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor hardtanh hardtanh_backward hardswish hardswish_backward
    hardsigmoid hardsigmoid_backward silu silu_backward gelu gelu_backward leaky_relu
    leaky_relu_backward sigmoid sigmoid_backward
"""


def order(dims: int) -> tuple[int, ...]:
    return (0, *range(2, dims), 1)


def _inverse_order(dims: int) -> tuple[int, ...]:
    return (0, dims - 1, *range(1, dims - 1))


def is_marked(value: Any) -> bool:
    return hasattr(value, _MARK)


def to_last(maps: Tensor) -> Tensor:
    return torch.permute_copy(maps, order(maps.dim())) if maps.dim() > 2 else maps


def from_last(maps: Tensor) -> Tensor:
    return torch.permute_copy(maps, _inverse_order(maps.dim())) if maps.dim() > 2 else maps


def _permute(stock: Any, x: Tensor, dims: Sequence[int]) -> Tensor:
    result = stock(x, dims)
    if x.dim() > 2 and tuple(dims) == _inverse_order(x.dim()):
        setattr(result, _MARK, True)
    return result


def _stored(stock: Any, *args: Any, **options: Any) -> Tensor:
    """Make XLA read this result from memory, where the next kernel needs it anyway.

    It would compute it again in each loop that uses it, and with it a whole chain of residual blocks.
    """
    torch_xla._XLAC._xla_optimization_barrier_([result := stock(*args, **options)])
    return result


def _rectifier(stock: Any, *args: Any) -> Tensor:
    return _elementwise(partial(_stored, stock), *args) if any(map(is_marked, args)) else stock(*args)


def _elementwise(stock: Any, *args: Any, **options: Any) -> Tensor:
    if (marked := next(filter(is_marked, args), None)) is None:
        return stock(*args, **options)
    shape, operands = marked.shape, list(args)
    for i, each in enumerate(args):
        if isinstance(each, Tensor) and each.dim():
            sizes = [1] * (len(shape) - each.dim()) + list(each.shape)
            # Where shapes do not fit, the error must give the model's own.
            if len(sizes) > len(shape) or any(1 != a != b != 1 for a, b in zip(sizes, shape, strict=True)):
                return stock(*args, **options)
            operands[i] = to_last(each if each.dim() == len(shape) else torch.view_copy(each, sizes))
    return from_last(stock(*operands, **options))


def _cat(stock: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    rests = {(each.shape[:1], each.shape[2:]) for each in tensors}
    if dim != 1 or len(rests) > 1 or not any(map(is_marked, tensors)):
        return stock(tensors, dim)
    return from_last(stock(list(map(to_last, tensors)), tensors[0].dim() - 1))


def _slice(stock: Any, x: Tensor, dim: int = 0, *bounds: Any) -> Tensor:
    if not is_marked(x) or not 0 < dim < x.dim():
        return stock(x, dim, *bounds)
    return from_last(stock(to_last(x), order(x.dim()).index(dim), *bounds))


def _pad(stock: Any, x: Tensor, margins: Sequence[int], *value: Any) -> Tensor:
    if not is_marked(x) or len(margins) > 2 * (x.dim() - 2):
        return stock(x, margins, *value)
    return from_last(stock(to_last(x), [0, 0, *margins], *value))


def _with_or_without_height(stock: Any, x: Tensor, dim: int) -> Tensor:
    """torch runs a 1-D convolution as a 2-D one, of height 1."""
    if not is_marked(x) or dim != 2:
        return stock(x, dim)
    return from_last(stock(to_last(x), 1))


OVERRIDES = tuple(
    Override(operator_named(name), "XLA", kernel, takes_stock_kernel=True)
    for kernel, names in (
        (_permute, "permute_copy"),
        (_elementwise, _ELEMENTWISE),
        (_rectifier, "relu threshold_backward"),
        (_cat, "cat"),
        (_slice, "slice_copy.Tensor"),
        (_pad, "constant_pad_nd"),
        (_with_or_without_height, "squeeze_copy.dim unsqueeze_copy"),
    )
    for name in names.split()
)
