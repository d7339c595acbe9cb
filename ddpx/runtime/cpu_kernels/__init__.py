"""Hand the operators on which XLA:CPU loses to ATen's kernels, as nodes of the same graph.

The overrides sit in torch's dispatcher, so they need no change to a model, and they also catch calls
made by torch's own Python, by the backward pass and by activation checkpointing.
"""

import warnings
from functools import partial

import torch

from ddpx.runtime.cpu_kernels import (
    attention,
    batch_norm,
    convolution,
    dropout,
    matmul,
    norms,
    pooling,
    selection,
    softmax,
)

_FAMILIES = (attention, batch_norm, convolution, dropout, matmul, norms, pooling, selection, softmax)
_libraries: list[torch.library.Library] = []


def enable() -> None:
    """Use the kernels in every graph traced from now on. Only for a process whose XLA device is the CPU."""
    if _libraries:
        return
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for family in _FAMILIES:
            for override in family.OVERRIDES:
                previous = torch.library.get_kernel(override.operator, override.key)
                kernel = partial(override.dispatch, previous)
                library.impl(override.operator, kernel, override.key, with_keyset=True, allow_override=True)
    _libraries.append(library)


def disable() -> None:
    """Go back to XLA's own lowerings. Graphs that were already traced keep working."""
    while _libraries:
        _libraries.pop()._destroy()


def is_enabled() -> bool:
    return bool(_libraries)
