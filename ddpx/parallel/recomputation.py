"""Activation checkpointing of a model's blocks, with no change to its code."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ddpx.errors import DDPXError
from ddpx.parallel.blocks import Forward, Kinds, find_blocks
from ddpx.patches import Changes


@contextlib.contextmanager
def _statistics_set_aside(norms: list[Any]) -> Iterator[None]:
    """Batch norm would count the recomputed batch a second time."""
    with contextlib.ExitStack() as stack:
        for norm in norms:
            stack.callback(norm._buffers.update, dict(norm._buffers))
            norm._buffers.update({name: each.clone() for name, each in norm.named_buffers(recurse=False)})
        yield


def _recomputed(norms: list[Any], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    calls: list[None] = []

    def run(*args: Any) -> Any:
        with _statistics_set_aside(norms if calls else []):
            calls.append(None)
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


def recompute(changes: Changes, model: nn.Module, kinds: Kinds | None) -> None:
    if not (blocks := find_blocks(model, kinds, "activation_checkpointing")):
        raise DDPXError("activation_checkpointing found no repeated layers. Give it a list of classes.")
    for block in blocks:
        if any(each.__name__ == "GradientCheckpointingLayer" for each in type(block).__mro__):
            # transformers' own way also keeps the layer from adding to its cache twice.
            changes.set(block, "gradient_checkpointing", True)
            changes.set(
                block, "_gradient_checkpointing_func", functools.partial(checkpoint, use_reentrant=False)
            )
        else:
            norms = [each for each in block.modules() if getattr(each, "track_running_stats", False)]
            changes.set(block, "forward", Forward(block, functools.partial(_recomputed, norms)))
