"""Replace the lowerings in which torch_xla 2.9.0 gives other numbers than eager PyTorch, on any device.

The replacements use XLA's own operators, and what those cannot do goes to the host.
"""

import functools
import os

from ddpx.backends.xla.ops import meta_checks
from ddpx.backends.xla.ops.corrections import (
    activations,
    autocast,
    batch_norm,
    complex_numbers,
    division,
    experts,
    foreach,
    half_precision,
    hashes,
    host,
    lookups,
    miscellany,
    promotion,
    reductions,
    resizing,
    sampling,
    slices,
    value_checks,
)
from ddpx.backends.xla.runtime import bad_values, gil, wiring
from ddpx.backends.xla.runtime.overrides import register
from ddpx.backends.xla.runtime.reads import DeviceAccess
from ddpx.errors import DDPXError
from ddpx.patches import Changes, Span, patch

# Each leaves cases to those before it. The reads go on top of these, and complex numbers on top of those.
_LAYERS = (
    host,
    value_checks,
    activations,
    batch_norm,
    division,
    experts,
    foreach,
    hashes,
    lookups,
    miscellany,
    promotion,
    reductions,
    resizing,
    sampling,
    slices,
    half_precision,
    meta_checks,
)
_DENSE_SCATTER = "XLA_DENSE_SCATTER_FACTOR"


@patch(
    "Operators on XLA tensors, and torch_xla's reads and launches",
    Span.PROCESS,
    "torch_xla's own give [other numbers than eager](reference/corrections.md). The tensors outlive a run",
)
def operators(changes: Changes, access: DeviceAccess) -> None:
    """The CPU kernels go on top, so apply them afterwards."""
    # A TPU's own scatter adds up what repeated indexes write, and starts products and extremes from 0.
    if os.environ.get(_DENSE_SCATTER, "0") != "0":
        raise DDPXError(f"{_DENSE_SCATTER} is set, which makes scatter wrong on a TPU. Unset it.")
    # torch_xla orders collectives by adding a "zero" to each input, the last result times 0.0. That turns
    # -0.0 into 0.0, and one infinity into NaN for every later collective. ddpx has a token of its own.
    changes.environ(**{_DENSE_SCATTER: "0"}, DISABLE_NUMERIC_CC_TOKEN="1")
    bad_values.clear()
    overrides = [item for layer in _LAYERS for item in layer.OVERRIDES]
    library = register([*overrides, *access.overrides(), *complex_numbers.OVERRIDES])
    changes.callback(library._destroy)
    autocast.register(library)
    foreach.allow_in_torch(changes)
    access.guard_bindings(changes)
    gil.release_while_asleep(changes)
    wiring.add_to_hashes(changes)


@functools.cache
def install() -> DeviceAccess:
    """Apply them for the rest of the process, and return what its reads and launches now pass through."""
    operators.keep(access := DeviceAccess())
    return access
