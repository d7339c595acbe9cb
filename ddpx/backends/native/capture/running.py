"""What the patches of a run must know of the step that this thread is running, recorded or not."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ddpx.capture import spent
from ddpx.libraries import torch_transformer
from ddpx.patches import Changes, Span, patch


@dataclass
class RunningStep:
    # Says whether code under `torch.compile` is to run as it was written.
    meets_compiled_code: Callable[[], bool]
    # Entered again for each backward pass, during which torch takes function modes off.
    function_mode: contextlib.AbstractContextManager[Any] = field(default_factory=contextlib.nullcontext)
    # The nodes from which backward passes have freed their graphs.
    roots: list[Any] = field(default_factory=list)

    def detach_spent(self, tensors: list[Tensor]) -> None:
        """A replay returns them with no history, so every call does."""
        spent.detach(spent.among([each for each in tensors if each.grad_fn is not None], self.roots))


class _Local(threading.local):
    step: RunningStep | None = None


_local = _Local()


def current() -> RunningStep | None:
    return _local.step


@contextlib.contextmanager
def running(step: RunningStep) -> Iterator[None]:
    outer, _local.step = _local.step, step
    try:
        with torch_transformer.without_shortcuts.applied():
            yield
    finally:
        _local.step = outer


@patch("`backward`, in a native step", Span.RUN, "Its hooks are recorded too, and its results are detached")
def noting_backward_passes(changes: Changes) -> None:
    run_backward = torch.autograd._engine_run_backward

    def backward(roots: Any, gradients: Any, retains: bool, *args: Any, **options: Any) -> Any:
        if (step := _local.step) is None:
            return run_backward(roots, gradients, retains, *args, **options)
        step.roots += [] if retains else spent.nodes_of(roots)
        with step.function_mode:
            return run_backward(roots, gradients, retains, *args, **options)

    changes.set(torch.autograd, "_engine_run_backward", backward)
