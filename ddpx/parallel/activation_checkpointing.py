"""Activation checkpointing of a model's blocks, with no change to its code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ddpx.errors import DDPXError
from ddpx.parallel.fsdp.blocks import Forward, find_blocks
from ddpx.parallel.options import LayerTypes
from ddpx.patches import Changes


class _State:
    """What a block's forward pass may advance: its layers' buffers and other attributes."""

    def __init__(self, holders: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
        self._holders, self._contents = holders, contents

    @classmethod
    def of(cls, block: nn.Module) -> "_State":
        layers = [layer for layer in block.modules() if not isinstance(layer, torch.jit.ScriptModule)]
        holders = [holder for layer in layers for holder in (vars(layer), layer._buffers)]
        return cls(holders, list(map(dict, holders)))

    def copy(self) -> "_State":
        """A copy whose tensors are clones. Tensors that were one object stay one."""
        tensors = {
            id(value): value
            for contents in self._contents
            for value in contents.values()
            if type(value) is torch.Tensor and not value.requires_grad
        }
        clones = {key: tensor.clone() for key, tensor in tensors.items()}
        copies = [
            {name: clones.get(id(value), value) for name, value in each.items()} for each in self._contents
        ]
        return _State(self._holders, copies)

    def restore(self) -> None:
        for holder, contents in zip(self._holders, self._contents, strict=True):
            for name in holder.keys() - contents.keys():
                del holder[name]
            holder.update(contents)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The recomputation starts from the state that the forward pass found, and leaves no trace."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    found, has_run = _State.of(block).copy(), False

    def run(*args: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return forward(*args, **kwargs)
        present = _State.of(block)
        found.copy().restore()  # A retained graph is recomputed again.
        try:
            return forward(*args, **kwargs)
        finally:
            present.restore()

    return checkpoint(run, *args, use_reentrant=False)


def _around_forward(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return _checkpointed(block, forward, *args, **kwargs)


def recompute(changes: Changes, model: nn.Module, layer_types: LayerTypes | None) -> None:
    if not (blocks := find_blocks(model, layer_types, "activation_checkpointing")):
        raise DDPXError("activation_checkpointing found no repeated layers. Give it a list of classes.")
    for block in blocks:
        if any(each.__name__ == "GradientCheckpointingLayer" for each in type(block).__mro__):
            # transformers' own way also keeps the layer from adding to its cache twice.
            changes.set(block, "gradient_checkpointing", True)
            changes.set(block, "_gradient_checkpointing_func", functools.partial(_checkpointed, block))
        else:
            changes.set(block, "forward", Forward(block, functools.partial(_around_forward, block)))
