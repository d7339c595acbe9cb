"""Max and average pooling, in 2-D and 3-D, and sums over feature maps. torch makes 1-D pooling into 2-D."""

import functools
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import call, is_worth_a_call, like, supported
from ddpx.backends.xla.cpu_kernels.channels_last import is_marked
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten


def _with_defaults(operator: Any, given: tuple[Any, ...], tensors: int) -> tuple[Any, ...]:
    """The dispatcher leaves out trailing arguments that have their default values."""
    missing = [argument.default_value for argument in operator._schema.arguments[tensors + len(given) :]]
    return tuple(tuple(value) if isinstance(value, list) else value for value in (*given, *missing))


@functools.cache
def _pooled_shape(name: str, shape: torch.Size, options: tuple[Any, ...]) -> torch.Size:
    result = getattr(aten, name)(torch.empty(shape, device="meta"), *options)
    return (result if isinstance(result, Tensor) else result[0]).shape


def _run_max(x: Tensor, out: Tensor, indices: Tensor, name: str, options: tuple[Any, ...]) -> None:
    getattr(aten, name).out(x, *options, out=out, indices=indices)


def _run_max_backward(grad: Tensor, indices: Tensor, grad_x: Tensor, name: str, options: Any) -> None:
    # Of its second argument the kernel reads only the shape and the layout.
    getattr(aten, name).grad_input(grad, grad_x, *options, indices, grad_input=grad_x)


def _run_average(x: Tensor, out: Tensor, name: str, options: tuple[Any, ...]) -> None:
    getattr(aten, name).out(x, *options, out=out)


def _run_average_backward(grad: Tensor, grad_x: Tensor, name: str, options: tuple[Any, ...]) -> None:
    getattr(aten, name).grad_input(grad, grad_x, *options, grad_input=grad_x)


def _maps(name: str, x: Tensor, inputs: int, outputs: int) -> tuple[int, int]:
    """ATen has channels-last kernels for batches of images."""
    return (inputs, outputs) if "2d" in name and x.dim() == 4 else (0, 0)


def _max(name: str, x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    if not supported(x):
        return NotImplemented
    options = _with_defaults(getattr(aten, name).default, options, 1)
    outputs = [(_pooled_shape(name, x.shape, options), dtype) for dtype in (x.dtype, torch.int64)]
    return tuple(call(_run_max, [x], outputs, name, options, maps=_maps(name, x, 1, 2), widens=False))


def _max_values(name: str, x: Tensor, *options: Any) -> Tensor:
    # torch_xla gives max pooling a derivative of its own, which searches for the maxima again.
    return getattr(aten, name)(x, *options)[0] if supported(x) else NotImplemented


def _max_backward(name: str, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if not supported(grad, x):
        return NotImplemented
    return call(
        _run_max_backward, [grad, options[-1]], [like(x)], name, options[:-1], maps=_maps(name, x, 2, 1)
    )[0]


def _average(name: str, x: Tensor, *options: Any) -> Tensor:
    if not supported(x):
        return NotImplemented
    options = _with_defaults(getattr(aten, name).default, options, 1)
    output = _pooled_shape(name, x.shape, options), x.dtype
    return call(_run_average, [x], [output], name, options, maps=_maps(name, x, 1, 1))[0]


def _average_backward(name: str, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if not supported(grad, x):
        return NotImplemented
    return call(_run_average_backward, [grad], [like(x)], name, options, maps=_maps(name, x, 1, 1))[0]


def _run_reduction(x: Tensor, out: Tensor, name: str, dims: list[int]) -> None:
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    out.view(sizes).copy_(getattr(torch, name)(x, dims, keepdim=True))


def _reduction(name: str, x: Tensor, dims: Any, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """Global pooling, and the gradient of a channel's scale."""
    if not is_marked(x) or not supported(x) or not is_worth_a_call(x) or dtype is not None or not dims:
        return NotImplemented
    chosen = [dim for dim in range(x.dim()) if dim in dims or dim - x.dim() in dims]
    if len(chosen) < len(dims):
        return NotImplemented
    shape = [1 if dim in chosen else size for dim, size in enumerate(x.shape) if keepdim or dim not in chosen]
    return call(_run_reduction, [x], [(shape, x.dtype)], name, chosen, maps=(1, 0))[0]


def _overrides(dims: int) -> list[Override]:
    maximum, average = f"max_pool{dims}d_with_indices", f"avg_pool{dims}d"
    kernels: list[tuple[str, str, Any]] = [
        (f"max_pool{dims}d", "AutogradXLA", functools.partial(_max_values, maximum)),
        (maximum, "XLA", functools.partial(_max, maximum)),
        (f"{maximum}_backward", "XLA", functools.partial(_max_backward, f"{maximum}_backward")),
        (average, "XLA", functools.partial(_average, average)),
        (f"{average}_backward", "XLA", functools.partial(_average_backward, f"{average}_backward")),
    ]
    return [Override(getattr(aten, name).default, key, kernel) for name, key, kernel in kernels]


OVERRIDES = (
    *_overrides(2),
    *_overrides(3),
    Override(aten.mean.dim, "XLA", functools.partial(_reduction, "mean")),
    Override(aten.sum.dim_IntList, "XLA", functools.partial(_reduction, "sum")),
)
