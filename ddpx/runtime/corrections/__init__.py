"""Replace the lowerings in which torch_xla 2.9.0 gives other numbers than eager PyTorch, on any device.

The replacements use only XLA's own operators.
"""

import functools

import torch

from ddpx.runtime.corrections import activations, autocast, batch_norm, miscellany
from ddpx.runtime.overrides import register


@functools.cache
def _library() -> torch.library.Library:
    library = register((*activations.OVERRIDES, *batch_norm.OVERRIDES, *miscellany.OVERRIDES))
    autocast.register(library)
    return library


def install() -> None:
    """Correct every graph traced from now on. The CPU kernels go on top, so enable them afterwards."""
    _library()
