"""Let code that names CUDA run on the XLA device."""

import functools
from typing import Any

import torch
import torch.utils._device
from torch import Tensor, nn

from ddpx.backends.xla.runtime import lazy
from ddpx.patches import Changes, Span, patch

METHODS = frozenset({Tensor.cuda, Tensor.to, Tensor.type})
_DTYPES = {kind.__name__: kind.dtype for kind in torch._tensor_classes}  # type: ignore[attr-defined]


def device_for(named: Any) -> Any:
    """The XLA device for any of CUDA's, a bare index included. Each rank has just one."""
    is_cuda = (
        named.startswith("cuda")
        if isinstance(named, str)
        else type(named) is int or (isinstance(named, torch.device) and named.type == "cuda")
    )
    return lazy.device() if is_cuda and as_xla.is_applied else named


def translated(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    if func is Tensor.type:
        return _as_type(args, kwargs)
    if func is Tensor.cuda and as_xla.is_applied:
        layout = kwargs.get("memory_format", torch.preserve_format)
        return Tensor.to, (args[0], lazy.device()), {"memory_format": layout}
    if "device" in kwargs:
        return func, args, kwargs | {"device": device_for(kwargs["device"])}
    return func, (args[0], *map(device_for, args[1:2]), *args[2:]), kwargs


def _as_type(args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """`w.type()` is "torch.xla.FloatTensor", which `x.type` does not know."""
    kind = args[1] if len(args) > 1 else kwargs.get("dtype")
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    module, _, short_name = name.rpartition(".")
    is_ours = module == "torch.xla" or (module == "torch.cuda" and as_xla.is_applied)
    if is_ours and short_name in _DTYPES:
        return Tensor.to, (args[0], lazy.device(), _DTYPES[short_name]), {}
    return Tensor.type, args, kwargs


@patch("CUDA's names stand for the XLA device", Span.RUN, "Code names the device that it was written for")
def as_xla(changes: Changes) -> None:
    context = torch.utils._device.DeviceContext
    make_context = context.__init__

    @functools.wraps(nn.Module.cuda)
    def move(module: nn.Module, device: Any = None) -> nn.Module:
        return module.to(lazy.device())

    changes.set(nn.Module, "cuda", move)
    changes.set(context, "__init__", lambda self, device: make_context(self, device_for(device)))
    changes.set(torch.cuda, "current_device", lambda: 0)
    changes.set(torch.cuda, "set_device", lambda device: None)
    changes.set(torch.cuda, "synchronize", lambda device=None: lazy.wait_for_device())
