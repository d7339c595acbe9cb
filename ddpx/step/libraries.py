"""Keep libraries from reading a step's tensors only to choose a shortcut, which would cut its graph."""

import contextlib
import functools
import sys
from collections.abc import Iterator

import torch

from ddpx.runtime import xla
from ddpx.runtime.imports import when_imported

_TRANSFORMERS = "transformers.utils.import_utils"


def _tell_transformers() -> None:
    """Outside a capture, its models look at each attention mask to choose a shortcut."""
    utilities = vars(sys.modules[_TRANSFORMERS])
    if (is_capturing := utilities.get("is_cuda_stream_capturing")) is not None:
        utilities["is_cuda_stream_capturing"] = lambda: xla.in_compiled_step() or is_capturing()


@contextlib.contextmanager
def without_torchs_shortcuts() -> Iterator[None]:
    """`nn.Transformer` compares its mask with the causal one, and checks padding for a path that XLA lacks.

    Only for the length of a trace, because TorchScript could not compile the stand-in.
    """
    layers, has_fast_path = vars(torch.nn.modules.transformer), torch.backends.mha.get_fastpath_enabled()
    detect = layers["_detect_is_causal_mask"]
    layers["_detect_is_causal_mask"] = lambda mask, is_causal=None, size=None: is_causal is True
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        layers["_detect_is_causal_mask"] = detect
        torch.backends.mha.set_fastpath_enabled(has_fast_path)


@functools.cache
def install() -> None:
    when_imported(_TRANSFORMERS, _tell_transformers)
