"""What merely having torch_xla installed calls for. Nothing here imports torch before the user does."""

import ctypes
import functools
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from ddpx.host import hardware, heap
from ddpx.host.imports import when_imported
from ddpx.patches import Changes, Span, patch


def prepare() -> None:
    if importlib.util.find_spec("torch_xla") is not None:
        load_libpython()
        if hardware.tpu_chips() == 0:
            when_imported("torch_xla._internal.tpu", no_metadata_query.keep)
        if hardware.tpu_chips() == hardware.gpus() == 0:
            heap.one_arena.keep()
        when_imported("torch", bfloat16_regions_for_cuda.keep)
        when_imported("torch_xla", stock_layers.keep)


def load_libpython() -> None:
    """Load the shared libpython that torch_xla links to: pyenv, uv and conda hide theirs from the loader."""
    name = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")):
        if folder and Path(folder, name).exists():
            ctypes.CDLL(str(Path(folder, name)))
            return


@patch(
    "torch_xla's TPU type, on a host with no TPU",
    Span.PROCESS,
    "With torch_xla installed, every `Trainer()` would ask a cloud metadata server, with no timeout",
)
def no_metadata_query(changes: Changes) -> None:
    """Not by torch_xla's variables: a job that this host submits to real TPUs would inherit those."""
    any_type = {"ACCELERATOR_TYPE": "v4-8", "WORKER_ID": "0"}
    tpu = sys.modules["torch_xla._internal.tpu"]
    changes.wrap(tpu, "get_tpu_env", lambda ask: lambda: ask() if hardware.tpu_chips() else any_type)
    # torch_xla is about to choose the same, with a warning.
    changes.environ(PJRT_DEVICE=os.environ.get("PJRT_DEVICE", "CPU"))


@patch(
    "torch's own `nn.GRU` and `clip_grad_norm_`",
    Span.PROCESS,
    "Importing torch_xla replaces both, for every device, with versions that differ",
)
def stock_layers(changes: Changes) -> None:
    """Its `GRU` runs on XLA tensors only, and takes no packed sequence.

    Its `clip_grad_norm_` reads from the device for an infinite order, refuses `foreach`, and leaves
    gradients unclipped where torch's passes a NaN on.
    """
    from torch import nn

    for owner, name in ((nn, "GRU"), (nn.utils, "clip_grad_norm_")):
        changes.wrap(owner, name, lambda replacement: vars(replacement).get("_orig", replacement))


@patch(
    "bfloat16 autocast regions for CUDA",
    Span.PROCESS,
    "With torch_xla installed and no CUDA, torch refuses to make one, even as a decorator",
)
def bfloat16_regions_for_cuda(changes: Changes) -> None:
    import torch

    stock = torch.cuda.is_bf16_supported

    @functools.wraps(stock)
    def is_bf16_supported(*args: Any, **kwargs: Any) -> bool:
        is_for_autocast = sys._getframe(1).f_globals is vars(torch.amp.autocast_mode)
        return (is_for_autocast and not torch.cuda.is_available()) or stock(*args, **kwargs)

    changes.set(torch.cuda, "is_bf16_supported", is_bf16_supported)
