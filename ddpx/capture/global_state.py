"""The settings that torch's C++ reads out of the observer's sight. A recording serves one set of them."""

import abc
import contextlib
import functools
import operator
import sys
from collections.abc import Hashable, Iterator

import torch
import torch.distributed as dist
from torch.utils._device import DeviceContext

from ddpx.capture.capturer import Capturer
from ddpx.capture.cpython import self_test

_C = torch._C
_ignored_subclasses = 0


def _virtual_subclasses() -> int:
    """It grows with each call of an abstract class's `register`, which may change what `isinstance` says."""
    return abc.get_cache_token() - _ignored_subclasses  # type: ignore[operator]


@contextlib.contextmanager
def ignoring_virtual_subclasses() -> Iterator[None]:
    global _ignored_subclasses
    before = _virtual_subclasses()
    try:
        yield
    finally:
        _ignored_subclasses += _virtual_subclasses() - before


_READERS = (
    torch.is_grad_enabled,
    torch.get_default_dtype,
    torch.is_autocast_cache_enabled,
    torch.is_inference_mode_enabled,
    *(
        functools.partial(read, device)
        for read in (torch.is_autocast_enabled, torch.get_autocast_dtype)
        for device in ("cpu", "cuda")
    ),
    *(getattr(_C, f"_get_{kind}_sdp_enabled") for kind in ("flash", "mem_efficient", "math", "cudnn")),
    _C._get_deterministic_algorithms,
    _C._is_torch_function_enabled,
    _virtual_subclasses,
    lambda: dist.group.WORLD,
)


def _modes() -> list[object]:
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


def settings(capturer: Capturer) -> Hashable:
    devices = (getattr(mode, "device", None) for mode in _modes())
    return (*map(operator.call, _READERS), *devices, capturer.settings())


def unsupported() -> str | None:
    """Why the step's Python must run now, whatever it reads. Ask with the back end's own modes off."""
    monitoring = getattr(sys, "monitoring", None)
    if sys.gettrace() is not None or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)):
        return "a debugger or a coverage tool is following the program. It replays without them"
    if failure := self_test.failure():
        return failure
    is_watched = (
        _C._len_torch_dispatch_stack()
        or any(type(mode) is not DeviceContext for mode in _modes())
        or torch.is_anomaly_enabled()
        or _C._autograd._profiler_enabled()
        or _C._are_functorch_transforms_active()
        or _C._autograd._top_saved_tensors_default_hooks(False)
    )
    return "a mode, a hook or a profiler of torch's is open around it. End that first" if is_watched else None
