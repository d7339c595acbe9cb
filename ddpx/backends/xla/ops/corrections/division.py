"""Division that rounds, shifts, and powers of integers."""

from functools import partial
from typing import Any

import torch
import torch_xla.core.xla_op_registry as registry
from torch import Tensor

from ddpx.backends.xla.runtime import bad_values, lazy
from ddpx.backends.xla.runtime.bad_values import Fault, require
from ddpx.backends.xla.runtime.overrides import Override, is_integral, widen

aten = torch.ops.aten
_truncating = registry.register("ddpx_divide", lambda left, right: left / right)


def _on_device(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(lazy.device(), dtype)
    return torch.tensor(value, device="cpu", dtype=torch.float64 if dtype.is_floating_point else None).to(
        lazy.device(), dtype
    )


def _require_nonzero(divisor: Any) -> None:
    if isinstance(divisor, Tensor):
        require(Fault.DIVISOR, divisor != 0)
    elif divisor == 0:
        raise RuntimeError("ZeroDivisionError")


def _of_integers(x: Tensor, y: Tensor, mode: str) -> Tensor:
    """torch_xla divides them in float32, which is exact only up to 2**24."""
    shape = torch.broadcast_shapes(x.shape, y.shape)
    x, y = (bad_values.as_int64(torch.expand_copy(each, shape)) for each in (x, y))
    quotient = lazy.bare(_truncating(x, y))
    return quotient - ((quotient * y != x) & ((x < 0) != (y < 0))).long() if mode == "floor" else quotient


def _floor_of_floats(x: Tensor, y: Tensor) -> Tensor:
    """By way of the remainder, as Python does: 1 / 0.1 rounds up to 10, but 1 // 0.1 is 9."""
    plain = x / y
    remainder = torch.fmod(x, y)
    whole = ((x - remainder) / y - ((remainder != 0) & ((y < 0) != (remainder < 0))).to(x.dtype)).round()
    return torch.where(y == 0, plain, whole)


def _divide(x: Any, y: Any, *, rounding_mode: str | None) -> Tensor:
    dtype = torch.result_type(x, y)
    if rounding_mode not in ("floor", "trunc") or dtype.is_complex or dtype == torch.bool:
        return NotImplemented
    if is_integral(dtype):
        _require_nonzero(y)
        return _of_integers(_on_device(x, dtype), _on_device(y, dtype), rounding_mode).to(dtype)
    x, y = (_on_device(value, widen(dtype)) for value in (x, y))
    return (_floor_of_floats(x, y) if rounding_mode == "floor" else (x / y).to(dtype).trunc()).to(dtype)


def _remainder(x: Any, y: Any) -> Tensor:
    if is_integral(torch.result_type(x, y)):
        _require_nonzero(y)
    return NotImplemented


def _floored_remainder(x: Any, y: Any) -> Tensor:
    """torch_xla adds the divisor times 0 or 1, which is NaN for an infinite one."""
    dtype = torch.result_type(x, y)
    if not dtype.is_floating_point:
        return _remainder(x, y)
    x, y = (_on_device(value, widen(dtype)) for value in (x, y))
    rest = torch.fmod(x, y)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest).to(dtype)


def _shift(operator: Any, x: Tensor, bits: Any) -> Tensor:
    """For `>>` torch_xla divides, which rounds a negative number the other way."""
    dtype = torch.result_type(x, bits)
    return operator(x.to(dtype), _on_device(bits, dtype)) if is_integral(dtype) else NotImplemented


def _power(stock: Any, base: Any, exponent: Any) -> Tensor:
    """XLA gives 0 for every negative power of -1."""
    if not isinstance(exponent, Tensor):
        if exponent.real < 0 and is_integral(torch.result_type(base, exponent)):
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        return stock(base, exponent)
    if not is_integral(torch.result_type(base, exponent)) or not exponent.dtype.is_signed:
        return stock(base, exponent)
    result = stock(base, exponent.abs())
    return result.masked_fill((exponent < 0) & (abs(base) != 1), 0)


OVERRIDES = (
    Override(aten.div.Tensor_mode, "XLA", _divide),
    Override(aten.floor_divide.default, "XLA", partial(_divide, rounding_mode="floor")),
    *(
        Override(getattr(operator, overload), "XLA", kernel)
        for operator, kernel in (
            (aten.fmod, _remainder),
            (aten.remainder, _floored_remainder),
            (aten.__rshift__, partial(_shift, torch.bitwise_right_shift)),
            (aten.__lshift__, partial(_shift, torch.bitwise_left_shift)),
        )
        for overload in ("Scalar", "Tensor")
    ),
    *(
        Override(operator, "XLA", _power, takes_stock_kernel=True)
        for operator in (aten.pow.Scalar, aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
    ),
)
