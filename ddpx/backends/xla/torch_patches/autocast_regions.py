"""Inside a step, autocast for "cuda" or "cpu" is autocast for the XLA device.

Code names the device that it was written for, most often to keep a few lines in float32. `torch.autocast`,
`custom_fwd` and `custom_bwd` all go through the functions that are redirected here.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddpx.patches import Changes, Span, patch

_OTHER_DEVICES = ("cuda", "cpu")
_BY_DEVICE = ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")
_OLDER_NAMES = {
    "is_autocast_cpu_enabled": "is_autocast_enabled",
    "set_autocast_cpu_enabled": "set_autocast_enabled",
    **{
        f"{verb}_autocast_{kind}_dtype": f"{verb}_autocast_dtype"
        for verb in ("get", "set")
        for kind in ("cpu", "gpu")
    },
}


class _Thread(threading.local):
    is_in_step = False


_thread = _Thread()


def _redirected(name: str, successor: str) -> Callable[..., Any]:
    original, by_device = getattr(torch, name), getattr(torch, successor)

    def call(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        named = [value for value in values if isinstance(value, str)]
        if not _thread.is_in_step or (named and named[0] not in _OTHER_DEVICES):  # Another thread's, say.
            return original(*args, **kwargs)
        return by_device("xla", *(value for value in values if not isinstance(value, str)))

    return call


@patch('Autocast for "cuda" and "cpu"', Span.STEP, "Code names the device that it was written for")
def _redirection(changes: Changes) -> None:
    cast = torch.amp.autocast_mode._cast

    def cast_inputs(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(
            value, "xla" if _thread.is_in_step and device_type in _OTHER_DEVICES else device_type, dtype
        )

    changes.set(torch.amp.autocast_mode, "_cast", cast_inputs)
    for name, successor in (_OLDER_NAMES | {name: name for name in _BY_DEVICE}).items():
        changes.set(torch, name, _redirected(name, successor))


@contextlib.contextmanager
def for_any_device() -> Iterator[None]:
    with of_the_caller(), _redirection.applied(), Changes() as changes:
        changes.set(_thread, "is_in_step", True)
        yield


@contextlib.contextmanager
def for_the_host() -> Iterator[None]:
    """Within a step, give the CPU its own autocast back, and the region that XLA is in."""
    is_enabled, dtype = torch.is_autocast_enabled("xla"), torch.get_autocast_dtype("xla")
    with Changes() as changes:
        changes.set(_thread, "is_in_step", False)
        if is_enabled:
            changes.enter_context(torch.autocast("cpu", dtype))
        yield


def of_the_caller() -> contextlib.AbstractContextManager[Any]:
    """A region for another device that is open around the whole step."""
    if not torch.is_autocast_enabled("xla"):
        for device in filter(torch.is_autocast_enabled, _OTHER_DEVICES):
            return torch.autocast("xla", torch.get_autocast_dtype(device))
    return contextlib.nullcontext()
