"""Hand the operators on which XLA:CPU loses to ATen's kernels, as nodes of the same graph.

The overrides sit in torch's dispatcher, so they need no change to a model, and they also catch calls
made by torch's own Python, by the backward pass and by activation checkpointing.
"""

from ddpx.backends.xla.cpu_kernels import (
    attention,
    batch_norm,
    channels_last,
    convolution,
    dropout,
    matmul,
    norms,
    pooling,
    recurrent,
    resampling,
    softmax,
    tensor_lists,
)
from ddpx.backends.xla.runtime.overrides import register
from ddpx.patches import Changes, Span, patch

_FAMILIES = (
    attention,
    batch_norm,
    channels_last,
    convolution,
    dropout,
    matmul,
    norms,
    pooling,
    recurrent,
    resampling,
    softmax,
    tensor_lists,
)


@patch(
    "ATen's kernels in graphs on a CPU",
    Span.PROCESS,
    "XLA's own are [slower](cpu.md#cpu-kernels). The tensors outlive a run",
)
def kernels(changes: Changes) -> None:
    """Graphs that were traced with them keep working once this is undone."""
    changes.callback(register(override for family in _FAMILIES for override in family.OVERRIDES)._destroy)


@patch("XLA's own kernels on a CPU", Span.RUN, "`cpu_kernels=False` asks for them")
def without_kernels(changes: Changes) -> None:
    if kernels.is_applied:
        kernels.undo()
        changes.callback(kernels.keep)
