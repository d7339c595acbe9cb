"""Turns activation checkpointing on for a model's blocks, with no change to its code."""

import functools

from torch import nn

from ddpx.collectives import job
from ddpx.errors import DDPXError
from ddpx.parallel.activation_checkpointing.recorder import checkpointed
from ddpx.parallel.fsdp.blocks import Forward, find_blocks
from ddpx.parallel.options import LayerTypes
from ddpx.patches import Changes


def recompute(changes: Changes, model: nn.Module, layer_types: LayerTypes | None) -> None:
    if not (blocks := find_blocks(model, layer_types, "activation_checkpointing")):
        raise DDPXError("activation_checkpointing found no repeated layers. Give it a list of classes.")
    backend = job.current().backend
    for block in blocks:
        changes.set(block, "forward", Forward(block, functools.partial(checkpointed, backend, block)))
