"""Finds the tensors that Python can still reach when a step's trace ends. The graph must compute those."""

import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ddpx import trace
from ddpx.backends.xla.capture.input_snapshot import InputSnapshot
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.live_tensors import live_tensors
from ddpx.backends.xla.runtime.reads import XlaTrace
from ddpx.capture.guards import Unsupported
from ddpx.patches import Changes, Span, patch


@patch("`backward` and TorchScript's methods", Span.STEP, "Both keep tensors where Python cannot see them")
def noting_hidden_holders(changes: Changes) -> None:
    run_backward, run_script = torch.autograd._engine_run_backward, torch._C.ScriptMethod.__call__

    def backward(roots: Any, gradients: Any, retains: bool, *args: Any, **options: Any) -> Any:
        if isinstance(step := trace.current(), XlaTrace) and not retains:
            step.spent += [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        return run_backward(roots, gradients, retains, *args, **options)

    def script(*args: Any, **kwargs: Any) -> Any:
        if isinstance(step := trace.current(), XlaTrace):
            step.runs_script = True
        return run_script(*args, **kwargs)

    changes.set(torch.autograd, "_engine_run_backward", backward)
    changes.set(torch._C.ScriptMethod, "__call__", script)


def _ancestors(nodes: list[Any], seen: set[Any]) -> Iterator[Any]:
    """The autograd nodes that `nodes` come from, but for the leaves' nodes, which outlive a backward pass."""
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            yield node
            nodes += [parent for parent, _ in node.next_functions]


def _spent(tensors: list[Tensor], roots: list[Any]) -> list[Tensor]:
    """The tensors whose history a backward pass has freed, at least in part."""
    if not roots or all(tensor.grad_fn in roots for tensor in tensors):
        return tensors if roots else []
    freed = set(_ancestors(list(roots), set()))
    return [tensor for tensor in tensors if not freed.isdisjoint(_ancestors([tensor.grad_fn], set()))]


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
    spent = {id(each): each for each in _spent(changed, roots)}
    for key in [key for key in spent if snapshot.find(spent[key]) is None]:
        torch._C._swap_tensor_impl(spent[key], spent[key].detach())  # type: ignore[attr-defined]
    unspent, has_let_go = {id(each) for each in changed} - spent.keys(), bool(spent or roots)
    del roots, recorded, changed, spent
    if has_let_go:
        del tensors
        tensors = _visible(snapshot)
    if not unspent.isdisjoint(map(id, tensors)):
        raise Unsupported("leaves a tensor whose backward pass is still to come. Detach it, or use no_grad")
    return tensors
