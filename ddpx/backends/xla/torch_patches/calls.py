"""See each call of a torch function before its arguments are parsed.

That is the last place where "cuda" can still be turned into the XLA device: the parser starts CUDA.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ddpx.backends.xla.torch_patches import cuda, generator_objects
from ddpx.patches import Changes, Span, patch

Caller = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_NO_OPTIONS: dict[str, Any] = {}


class _Calls(TorchFunctionMode):
    caller: Caller | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or _NO_OPTIONS
        if "device" in kwargs or func in cuda.METHODS:
            func, args, kwargs = cuda.translated(func, args, kwargs)
        if kwargs.get("generator") is not None:
            func = generator_objects.drawing(func)
        return func(*args, **kwargs) if self.caller is None else self.caller(func, args, kwargs)


_mode = _Calls()


def _remove() -> bool:
    """Wherever it is in this thread's stack, since a run need not end inside the modes that it began in."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for mode in reversed(stack):
        if mode is not _mode:
            torch._C._push_on_torch_function_stack(mode)
    return _mode in stack


# A loader's workers must not touch the device.
os.register_at_fork(after_in_child=_remove)


@contextlib.contextmanager
def seen(is_seen: bool = True) -> Iterator[None]:
    """ddpx's own loops over tensors run unseen, which is quicker."""
    was_seen = _remove()
    if is_seen:
        torch._C._push_on_torch_function_stack(_mode)
    try:
        yield
    finally:
        _remove()
        if was_seen:
            torch._C._push_on_torch_function_stack(_mode)


@contextlib.contextmanager
def made_by(caller: Caller) -> Iterator[None]:
    """Each call becomes `caller(function, args, kwargs)`."""
    with seen(), Changes() as changes:
        changes.set(_mode, "caller", caller)
        yield


@patch(
    "A torch function mode",
    Span.RUN,
    'Code for GPUs names "cuda", and a `torch.Generator` cannot be on XLA',
    per_thread=True,
)
def on_this_thread(changes: Changes) -> None:
    _remove()
    torch._C._push_on_torch_function_stack(_mode)
    changes.callback(_remove)


@patch("That mode, in the backward pass", Span.RUN, "torch takes it off until `backward` returns")
def in_backward(changes: Changes) -> None:
    apply, make_frame = BackwardCFunction.apply, torch.utils.checkpoint._CheckpointFrame.__init__

    @functools.wraps(apply)
    def apply_seen(context: Any, *gradients: Any) -> Any:
        if context._forward_cls.__module__.startswith("ddpx."):
            return apply(context, *gradients)
        with seen():
            return apply(context, *gradients)

    @functools.wraps(make_frame)
    def make_frame_seen(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        make_frame(frame, seen()(recompute), *args, **kwargs)

    changes.set(BackwardCFunction, "apply", apply_seen)
    changes.set(torch.utils.checkpoint._CheckpointFrame, "__init__", make_frame_seen)
