"""A `torch.Generator` for the XLA device is one of the CPU's: it draws there, and the result is uploaded.

XLA's generator is a single stream in the graph, which no object could stand for.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ddpx import trace
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.torch_patches import cuda
from ddpx.patches import Changes, Span, patch

__replay_scope__ = "inherited"

# What these draw depends on their tensor's shape and type alone, so it need not be read.
_FILLS = frozenset(
    getattr(Tensor, f"{name}_")
    for name in (
        "normal",
        "uniform",
        "random",
        "exponential",
        "cauchy",
        "log_normal",
        "geometric",
        "bernoulli",
    )
)


def _is_xla(device: Any) -> bool:
    return device is not None and torch.device(cuda.device_for(device)).type == "xla"


@functools.cache
def drawing(func: Any) -> Any:
    """`func`, for a call that gives it a generator."""
    return functools.update_wrapper(functools.partial(_draw, func), func)


def _draw(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace.prevent_replay("draws from a torch.Generator. Leave `generator` out")
    if _is_xla(kwargs.get("device")):
        return _uploaded(func(*args, **kwargs | {"device": "cpu"}))
    has_other_tensors = any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values()))
    if func in _FILLS and lazy.on_device(args[0]) and not has_other_tensors:
        blank = torch.empty(args[0].shape, dtype=args[0].dtype, device="cpu")
        return args[0].copy_(_uploaded(func(blank, *args[1:], **kwargs)))
    return func(*args, **kwargs)


def _uploaded(drawn: Tensor) -> Tensor:
    return lazy.upload([drawn])[0].requires_grad_(drawn.requires_grad)


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if _is_xla(device) else device)


@patch("`torch.Generator`", Span.RUN, "It cannot be made for the XLA device")
def for_any_device(changes: Changes) -> None:
    changes.set(torch, "Generator", Generator)
