"""Max and average pooling, in 2-D and 3-D. torch makes 1-D pooling into 2-D."""

import functools
from typing import Any

import torch
from torch import Tensor

from ddpx.xla.cpu_kernels.call import call, fill, like, supported
from ddpx.xla.overrides import Override

aten = torch.ops.aten

_VECTOR = 8


def _with_defaults(operator: Any, given: tuple[Any, ...], tensors: int) -> tuple[Any, ...]:
    """The dispatcher leaves out trailing arguments that have their default values."""
    missing = [argument.default_value for argument in operator._schema.arguments[tensors + len(given) :]]
    return tuple(tuple(value) if isinstance(value, list) else value for value in (*given, *missing))


@functools.cache
def _pooled_shape(name: str, shape: torch.Size, options: tuple[Any, ...]) -> torch.Size:
    result = getattr(aten, name)(torch.empty(shape, device="meta"), *options)
    return (result if isinstance(result, Tensor) else result[0]).shape


def _run_max(x: Tensor, out: Tensor, indices: Tensor, name: str, options: tuple[Any, ...]) -> None:
    operator = getattr(aten, name)
    if name == "max_pool2d_with_indices" and x.dim() == 4 and x.shape[1] >= _VECTOR:
        # ATen vectorizes over channels only, which repays the transposes several times over.
        fill([out, indices], operator.default(x.contiguous(memory_format=torch.channels_last), *options))
    else:
        operator.out(x, *options, out=out, indices=indices)


def _run_max_backward(grad: Tensor, indices: Tensor, grad_x: Tensor, dims: int) -> None:
    grad_x.zero_().flatten(-dims).scatter_add_(-1, indices.flatten(-dims), grad.flatten(-dims))


def _run_average(x: Tensor, out: Tensor, name: str, options: tuple[Any, ...]) -> None:
    getattr(aten, name).out(x, *options, out=out)


def _run_average_backward(grad: Tensor, grad_x: Tensor, name: str, options: tuple[Any, ...]) -> None:
    # Of its second argument the kernel reads only the shape.
    getattr(aten, name).grad_input(grad, grad_x, *options, grad_input=grad_x)


def _max(name: str, x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    if not supported(x):
        return NotImplemented
    options = _with_defaults(getattr(aten, name).default, options, 1)
    shape = _pooled_shape(name, x.shape, options)
    return tuple(call(_run_max, [x], [(shape, x.dtype), (shape, torch.int64)], name, options))


def _max_values(name: str, x: Tensor, *options: Any) -> Tensor:
    # torch_xla gives max pooling a derivative of its own, which searches for the maxima again.
    return getattr(aten, name)(x, *options)[0] if supported(x) else NotImplemented


def _max_backward(dims: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if not supported(grad, x):
        return NotImplemented
    return call(_run_max_backward, [grad, options[-1]], [like(x)], dims)[0]


def _average(name: str, x: Tensor, *options: Any) -> Tensor:
    if not supported(x):
        return NotImplemented
    options = _with_defaults(getattr(aten, name).default, options, 1)
    return call(_run_average, [x], [(_pooled_shape(name, x.shape, options), x.dtype)], name, options)[0]


def _average_backward(name: str, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if not supported(grad, x):
        return NotImplemented
    return call(_run_average_backward, [grad], [like(x)], name, options)[0]


def _overrides(dims: int) -> list[Override]:
    maximum, average = f"max_pool{dims}d_with_indices", f"avg_pool{dims}d"
    kernels: list[tuple[str, str, Any]] = [
        (f"max_pool{dims}d", "AutogradXLA", functools.partial(_max_values, maximum)),
        (maximum, "XLA", functools.partial(_max, maximum)),
        (f"{maximum}_backward", "XLA", functools.partial(_max_backward, dims)),
        (average, "XLA", functools.partial(_average, average)),
        (f"{average}_backward", "XLA", functools.partial(_average_backward, f"{average}_backward")),
    ]
    return [Override(getattr(aten, name).default, key, kernel) for name, key, kernel in kernels]


OVERRIDES = (*_overrides(2), *_overrides(3))
