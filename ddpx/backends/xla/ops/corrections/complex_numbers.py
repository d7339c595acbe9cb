"""Views and casts of complex tensors. What computes with them is in `host.py`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.ops.corrections.host import on_host
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.overrides import Override
from ddpx.errors import DDPXError

aten = torch.ops.aten


def _view_as_real(stock: Any, z: Tensor) -> Tensor:
    """torch_xla declares a layout with one dimension too few, and aborts when the result is transposed."""
    return torch.view_copy(stock(z), (*z.shape, 2))


def _is_unreadable(value: Any) -> bool:
    """torch_xla drops the imaginary part of a complex128 on its way to the host."""
    return isinstance(value, Tensor) and value.dtype == torch.complex128 and lazy.on_device(value)


def _read_by_parts(z: Tensor) -> Tensor:
    return torch.view_as_complex(torch.view_as_real_copy(z).cpu())


def _to_cpu(stock: Any, tensors: list[Any]) -> list[Tensor]:
    return stock([_read_by_parts(each) if _is_unreadable(each) else each for each in tensors])


def _converted(x: Tensor, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    if dtype == torch.complex32:
        raise DDPXError("XLA has no complex32. Convert to complex64.")
    if dtype == torch.bool and x.is_complex() and lazy.on_device(x):  # XLA looks at the real part alone.
        return (torch.view_as_real_copy(x) != 0).any(-1)
    return _read_by_parts(x) if _is_unreadable(x) and device is not None and device.type == "cpu" else x


def _to_copy(stock: Any, x: Tensor, **options: Any) -> Tensor:
    converted = _converted(x, options.get("dtype"), options.get("device"))
    if converted is not x and converted.is_cpu:
        return converted.to(options.get("dtype") or x.dtype)
    return stock(converted, **options)


def _copy(stock: Any, target: Tensor, source: Any, *options: Any) -> Tensor:
    if isinstance(source, Tensor) and source.is_complex():
        source = _converted(source, target.dtype, target.device)
        if source.is_cpu and target.is_cpu:
            return target.copy_(source)
    return stock(target, source, *options)


def _with_gradient_of_its_own(stock: Any, *args: Any) -> Tensor:
    """torch's derivative reads stale sizes from a gradient that is a view on XLA."""
    spectrum = stock(*args)
    return spectrum * 1 if spectrum.requires_grad else spectrum


def _diagonal_scatter(stock: Any, x: Tensor, values: Tensor, *options: Any) -> Tensor:
    """torch's derivative gives real values a complex gradient."""
    return stock(x, values.to(x.dtype), *options)


def _is_infinite(x: Tensor) -> Tensor:
    """ATen's version takes views, which a kernel of torch_xla's may not."""
    return on_host(aten.isinf.default, x) if x.is_complex() else NotImplemented


def _with_eagers_gradient(operator: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    """An infinite order's derivative may multiply an infinity by a mask, which XLA takes for a choice."""
    if not (x.is_complex() and x.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    lazy.count_fallback(operator._schema.name)
    return operator(x.cpu(), *args, **options).to(x.device)


def _renorm_in_place(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(x.renorm(*args)) if x.is_complex() else NotImplemented


OVERRIDES = (
    *(
        Override(operator, "AutogradXLA", partial(_with_eagers_gradient, operator))
        for operator in (aten.renorm.default, aten.linalg_vector_norm.default)
    ),
    Override(aten.renorm_.default, "AutogradXLA", _renorm_in_place),
    Override(aten.view_as_real_copy.default, "XLA", _view_as_real, takes_stock_kernel=True),
    Override(aten._to_copy.default, "XLA", _to_copy, takes_stock_kernel=True),
    Override(aten.copy.default, "XLA", _copy, takes_stock_kernel=True),
    Override(aten.copy_.default, "XLA", _copy, takes_stock_kernel=True),
    Override(aten._to_cpu.default, "XLA", _to_cpu, takes_stock_kernel=True),
    Override(aten._fft_r2c.default, "AutogradXLA", _with_gradient_of_its_own, takes_stock_kernel=True),
    Override(aten.diagonal_scatter.default, "AutogradXLA", _diagonal_scatter, takes_stock_kernel=True),
    Override(aten.isinf.default, "XLA", _is_infinite),
)
