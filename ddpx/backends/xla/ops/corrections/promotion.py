"""Operators that torch_xla computes in their first operand's type, where eager PyTorch takes a wider one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as Promotion
from torch._prims_common import elementwise_dtypes

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.overrides import Override, is_integral, widen

aten = torch.ops.aten


def _in_common_type(operator: Any, operands: slice, kind: Promotion, *args: Any, **options: Any) -> Tensor:
    given = [value for value in args[operands] if value is not None]
    dtypes = {value.dtype for value in given if isinstance(value, Tensor)}
    if len(dtypes) == 1 and not is_integral(*dtypes):
        return NotImplemented
    _, dtype = elementwise_dtypes(*given, type_promotion_kind=kind)
    if dtypes == {dtype}:
        return NotImplemented
    cast = list(args)
    cast[operands] = [value.to(dtype) if isinstance(value, Tensor) else value for value in args[operands]]
    return operator(*cast, **options)


def _beside_a_scalar(operator: Any, x: Any, y: Any) -> Tensor:
    """A tensor with no dimensions does not widen one that has some."""
    if (
        not (isinstance(x, Tensor) and isinstance(y, Tensor))
        or x.dtype == y.dtype
        or bool(x.dim()) == bool(y.dim())
    ):
        return NotImplemented
    dtype = torch.result_type(x, y)
    return operator(x.to(dtype), y.to(dtype))


def _with_exact_number(operator: Any, x: Any, number: Any) -> Tensor:
    """torch_xla first rounds the number to half precision, where 100,000 is infinite."""
    if not isinstance(x, Tensor) or widen(x.dtype) == x.dtype or not x.dim():
        return NotImplemented
    is_scalar = not isinstance(number, Tensor) or (number.is_cpu and not number.dim())
    if not is_scalar or torch.result_type(x, number) != x.dtype:
        return NotImplemented
    return operator(x.float(), number).to(x.dtype)


def _compare(stock: Any, x: Tensor, number: Any) -> Tensor:
    """Eager PyTorch first wraps a whole number into the tensor's type: to uint8, -1 is 255."""
    if type(number) is int and x.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32):
        limits = torch.iinfo(x.dtype)
        number = (number - limits.min) % 2**limits.bits + limits.min
    return stock(x, number)


def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """A running count of a mask would be a mask."""
    dtype = dtype or (torch.int64 if is_integral(x.dtype) else x.dtype)
    return NotImplemented if dtype == x.dtype else torch.cumsum(x.to(dtype), dim, dtype=dtype)


def _trace(x: Tensor) -> Tensor:
    return x.long().trace() if is_integral(x.dtype) and x.dtype != torch.int64 else NotImplemented


def _is_infinite(x: Tensor) -> Tensor:
    """torch_xla takes an integer type's limit for infinity."""
    return torch.zeros_like(x, dtype=torch.bool) if is_integral(x.dtype) else NotImplemented


def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """torch_xla leaves the fractions in a tensor that it calls integral."""
    if dtype is None or not is_integral(dtype):
        return NotImplemented
    return lazy.upload([torch.linspace(start, end, steps, dtype=dtype, device="cpu")])[0]


def _arange(start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Tensor:
    """torch_xla counts in the result's type, where a bound may wrap or round."""
    if out.dtype.itemsize >= 4:
        return NotImplemented
    return aten._copy_from_and_resize(torch.arange(start, end, step, dtype=out.dtype, device="cpu"), out)


_FIRST_TWO, _ALL = slice(2), slice(None)
_OF_REAL_NUMBERS = (aten.asin.default, aten.erfc.default, aten.erfinv.default)
_WIDENED_BY_A_SCALAR = (
    *(aten.maximum.default, aten.minimum.default, aten.atan2.default, aten.pow.Tensor_Tensor),
    *(
        aten.remainder.Tensor,
        aten.xlogy.Tensor,
        aten.bitwise_left_shift.Tensor,
        aten.bitwise_right_shift.Tensor,
    ),
    *(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor),
)

OVERRIDES = (
    *(
        Override(operator, "XLA", partial(_in_common_type, operator, operands, kind))
        for operator, operands, kind in (
            (aten.where.self, slice(1, None), Promotion.NO_OPMATH),
            (aten.clamp.default, _ALL, Promotion.DEFAULT),
            (aten.clamp_min.default, _ALL, Promotion.DEFAULT),
            (aten.clamp_max.default, _ALL, Promotion.DEFAULT),
            (aten.addcmul.default, _ALL, Promotion.DEFAULT),
            (aten.addcdiv.default, _ALL, Promotion.DEFAULT),
            (aten.smooth_l1_loss.default, _FIRST_TWO, Promotion.DEFAULT),
            (aten.native_dropout_backward.default, slice(1), Promotion.INT_TO_FLOAT),
            *((operator, _ALL, Promotion.INT_TO_FLOAT) for operator in _OF_REAL_NUMBERS),
        )
    ),
    *(
        Override(operator.Scalar, "XLA", _compare, takes_stock_kernel=True)
        for operator in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
    ),
    *(
        Override(getattr(operator, overload), "XLA", partial(_with_exact_number, operator))
        for operator in (aten.div, aten.mul)
        for overload in ("Scalar", "Tensor")
    ),
    *(Override(operator, "XLA", partial(_beside_a_scalar, operator)) for operator in _WIDENED_BY_A_SCALAR),
    Override(aten.arange.start_out, "XLA", _arange),
    Override(aten.cumsum.default, "XLA", _cumsum),
    Override(aten.trace.default, "XLA", _trace),
    Override(aten.isneginf.default, "XLA", _is_infinite),
    Override(aten.isposinf.default, "XLA", _is_infinite),
    Override(aten.linspace.default, "XLA", _linspace),
)
