"""Make `module.to(device)` keep each parameter's identity on XLA, as it does on CUDA.

torch makes new `Parameter` objects when a module moves to or from XLA. That unties tied weights, and
leaves an optimizer that was made earlier updating tensors that the model no longer uses.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ddpx.backends.xla.runtime import lazy, live_tensors
from ddpx.backends.xla.torch_patches import cuda
from ddpx.patches import Changes, Span, patch


def _swap_in(tensor: torch.Tensor, value: torch.Tensor) -> None:
    replacement = value.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    gradient = tensor.grad if tensor.is_leaf else None
    torch._C._swap_tensor_impl(tensor, replacement)  # type: ignore[attr-defined]
    if gradient is not None:
        tensor.grad = gradient.to(tensor.device)
    # Hooks are listed on the Python object, but attached to the storage that was swapped out.
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(tensor, hooks):
            setattr(tensor, hooks, getattr(tensor, hooks))


def _move_parameters(module: nn.Module, target: torch.device, on_host: tuple[str, ...]) -> None:
    sources, copy = (on_host, lazy.upload) if target.type == "xla" else (("xla",), lazy.download)
    # A TorchScript module that was loaded from a file has plain tensors for parameters.
    moving = [
        parameter
        for parameter in module.parameters()
        if parameter.device.type in sources and type(parameter) in (nn.Parameter, torch.Tensor)
    ]
    scripted = [layer._parameters for layer in module.modules() if isinstance(layer, torch.jit.ScriptModule)]
    places = [(holder, name, parameter) for holder in scripted for name, parameter in holder.items()]
    for group in lazy.in_transfers(moving):  # So that the model is never in memory twice.
        for parameter, value in zip(group, copy(group), strict=True):
            _swap_in(parameter, value)
    for holder, name, moved in places:  # TorchScript still holds what was swapped out.
        holder[name] = moved
    live_tensors.remember(moving)


def _keeping_identity(
    move: Callable[..., nn.Module], target_of: Callable[..., torch.device | None], host: str
) -> Any:
    @functools.wraps(move)
    def wrapper(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        args = (*map(cuda.device_for, args[:1]), *args[1:])
        kwargs = {name: cuda.device_for(value) for name, value in kwargs.items()}
        target = target_of(*args, **kwargs)
        tensors = itertools.chain(module.parameters(), module.buffers())
        if target is None or not (target.type == "xla" or any(map(lazy.on_device, tensors))):
            return move(module, *args, **kwargs)
        if target.type in ("xla", "cpu"):
            _move_parameters(module, target, ("cpu", host))
        # A TorchScript module's buffers are no dictionary, and cannot be iterated over.
        places = [(layer._buffers, name) for layer in module.modules() for name, _ in layer._buffers.items()]
        originals = [holder[name] for holder, name in places]
        move(module, *args, **kwargs)
        # Buffers are copied one place at a time, so tie again those that were one tensor.
        moved: dict[int, Any] = {}
        for (holder, name), original in zip(places, originals, strict=True):
            holder[name] = moved.setdefault(id(original), holder[name])
        return module

    return wrapper


@patch("`Module.to` and `Module.cpu`", Span.RUN, "A move to or from XLA would untie weights")
def parameters_keep_identity(changes: Changes, host: str = "cpu") -> None:
    def target_of(*args: Any, **kwargs: Any) -> torch.device | None:
        return torch._C._nn._parse_to(*args, **kwargs)[0]

    changes.wrap(nn.Module, "to", lambda move: _keeping_identity(move, target_of, host))
    changes.wrap(nn.Module, "cpu", lambda move: _keeping_identity(move, lambda: torch.device("cpu"), host))
