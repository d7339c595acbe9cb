"""Hand the operators on which XLA:CPU loses to ATen's kernels, as nodes of the same graph.

The overrides sit in torch's dispatcher, so they need no change to a model, and they also catch calls
made by torch's own Python, by the backward pass and by activation checkpointing.
"""

import torch

from ddpx.runtime.cpu_kernels import (
    attention,
    batch_norm,
    convolution,
    dropout,
    matmul,
    norms,
    pooling,
    recurrent,
    resampling,
    selection,
    softmax,
)
from ddpx.runtime.overrides import register

_FAMILIES = (
    attention,
    batch_norm,
    convolution,
    dropout,
    matmul,
    norms,
    pooling,
    recurrent,
    resampling,
    selection,
    softmax,
)
_libraries: list[torch.library.Library] = []


def enable() -> None:
    """Use the kernels in every graph traced from now on. Only for a process whose XLA device is the CPU."""
    if not _libraries:
        _libraries.append(register(override for family in _FAMILIES for override in family.OVERRIDES))


def disable() -> None:
    """Go back to XLA's own lowerings. Graphs that were already traced keep working."""
    while _libraries:
        _libraries.pop()._destroy()


def is_enabled() -> bool:
    return bool(_libraries)
