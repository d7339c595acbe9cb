"""Replace the lowerings in which torch_xla 2.9.0 gives other numbers than eager PyTorch, on any device.

The replacements use only XLA's own operators.
"""

import functools

import torch

from ddpx.runtime import bad_values
from ddpx.runtime.corrections import (
    activations,
    autocast,
    batch_norm,
    hashes,
    lookups,
    miscellany,
    promotion,
    reductions,
    value_checks,
)
from ddpx.runtime.overrides import register


@functools.cache
def _libraries() -> list[torch.library.Library]:
    bad_values.clear()
    checks = register(value_checks.OVERRIDES)  # Lowest, since some corrections call their operator again.
    families = activations, batch_norm, hashes, lookups, miscellany, promotion, reductions
    library = register(item for family in families for item in family.OVERRIDES)
    autocast.register(library)
    return [checks, library]


def install() -> None:
    """Correct every graph traced from now on. The CPU kernels go on top, so enable them afterwards."""
    _libraries()
