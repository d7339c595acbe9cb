"""Replace the lowerings in which torch_xla 2.9.0 gives other numbers than eager PyTorch, on any device.

The replacements use XLA's own operators, and what those cannot do goes to the host.
"""

import functools
import os

import torch

from ddpx.errors import DDPXError
from ddpx.runtime import bad_values, reads
from ddpx.runtime.corrections import (
    activations,
    autocast,
    batch_norm,
    complex_numbers,
    division,
    half_precision,
    hashes,
    host,
    lookups,
    miscellany,
    promotion,
    reductions,
    resizing,
    sampling,
    value_checks,
)
from ddpx.runtime.overrides import register

# Each leaves cases to those before it.
_LAYERS = (
    host,
    value_checks,
    activations,
    batch_norm,
    division,
    hashes,
    lookups,
    miscellany,
    promotion,
    reductions,
    resizing,
    sampling,
    half_precision,
    # A kernel in Python holds the GIL, so it must never be the one to wait for the device.
    reads,
    complex_numbers,
)
_DENSE_SCATTER = "XLA_DENSE_SCATTER_FACTOR"


@functools.cache
def _library() -> torch.library.Library:
    # A TPU's own scatter adds up what repeated indexes write, and starts products and extremes from 0.
    if os.environ.setdefault(_DENSE_SCATTER, "0") != "0":
        raise DDPXError(f"{_DENSE_SCATTER} is set, which makes scatter wrong on a TPU. Unset it.")
    bad_values.clear()
    library = register(item for layer in _LAYERS for item in layer.OVERRIDES)
    autocast.register(library)
    reads.install()
    return library


def install() -> None:
    """Correct every graph traced from now on. The CPU kernels go on top, so enable them afterwards."""
    _library()
