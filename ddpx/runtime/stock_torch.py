"""Give back the parts of `torch.nn` that torch_xla replaces, for every device, when it is imported.

Its `GRU` runs on XLA tensors only, and takes no packed sequence. Its `clip_grad_norm_` reads from the device
for an infinite order, refuses `foreach`, and leaves gradients unclipped where torch's passes a NaN on.
"""

import functools
import sys


def restore() -> None:
    from torch import nn

    for owner, name in ((nn, "GRU"), (nn.utils, "clip_grad_norm_")):
        replacement = getattr(owner, name)
        setattr(owner, name, vars(replacement).get("_orig", replacement))


def allow_bfloat16_regions_for_cuda() -> None:
    """With torch_xla installed and no CUDA, torch refuses to make one, even as a decorator."""
    import torch

    stock = torch.cuda.is_bf16_supported

    @functools.wraps(stock)
    def is_bf16_supported(including_emulation: bool = True) -> bool:
        is_for_autocast = sys._getframe(1).f_globals is vars(torch.amp.autocast_mode)
        return (is_for_autocast and not torch.cuda.is_available()) or stock(including_emulation)

    torch.cuda.is_bf16_supported = is_bf16_supported
