"""Finds the tensors that Python can still reach when a step's trace ends. The graph must compute those."""

import gc
import sys
from typing import Any

import torch
from torch import Tensor

from ddpx import trace
from ddpx.backends.xla.capture.input_snapshot import InputSnapshot
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.live_tensors import live_tensors
from ddpx.backends.xla.runtime.reads import XlaTrace
from ddpx.capture import spent
from ddpx.capture.guards import Unsupported
from ddpx.patches import Changes, Span, patch


@patch("`backward` and TorchScript's methods", Span.STEP, "Both keep tensors where Python cannot see them")
def noting_hidden_holders(changes: Changes) -> None:
    run_backward, run_script = torch.autograd._engine_run_backward, torch._C.ScriptMethod.__call__

    def backward(roots: Any, gradients: Any, retains: bool, *args: Any, **options: Any) -> Any:
        if isinstance(step := trace.current(), XlaTrace) and not retains:
            step.spent += spent.nodes_of(roots)
        return run_backward(roots, gradients, retains, *args, **options)

    def script(*args: Any, **kwargs: Any) -> Any:
        if isinstance(step := trace.current(), XlaTrace):
            step.runs_script = True
        return run_script(*args, **kwargs)

    changes.set(torch.autograd, "_engine_run_backward", backward)
    changes.set(torch._C.ScriptMethod, "__call__", script)


def _visible(snapshot: InputSnapshot) -> list[Tensor]:
    """Every live tensor is an output, so garbage that is collected at odd times would change the graph."""
    gc.collect(1)
    tensors: list[Any] = [*live_tensors(), object()]
    *counts, of_this_list_alone = map(sys.getrefcount, tensors)
    return [
        t for t, count in zip(tensors, counts, strict=False) if count > of_this_list_alone or snapshot.find(t)
    ]


def live_outputs(step: XlaTrace, snapshot: InputSnapshot) -> list[Tensor]:
    """Detaches each new tensor whose backward pass has run, which frees all that its history held."""
    torch.clear_autocast_cache()
    roots, step.spent = step.spent, []
    tensors = _visible(snapshot)
    recorded = [each for each in tensors if each.grad_fn is not None]
    changed = [
        t for t in recorded if (found := snapshot.find(t)) is None or found.writes != lazy.writes_to(t)
    ]
    if any(tensor.retains_grad for tensor in changed):
        raise Unsupported("retains the gradient of a tensor that outlives it. Let that tensor go")
    freed = spent.among(changed, roots)
    spent.detach(each for each in freed if snapshot.find(each) is None)
    unspent, has_let_go = set(map(id, changed)) - set(map(id, freed)), bool(freed or roots)
    del roots, recorded, changed, freed
    if has_let_go:
        del tensors
        tensors = _visible(snapshot)
    if not unspent.isdisjoint(map(id, tensors)):
        raise Unsupported("leaves a tensor whose backward pass is still to come. Detach it, or use no_grad")
    return tensors
