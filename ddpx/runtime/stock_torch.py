"""Give back the parts of `torch.nn` that torch_xla replaces, for every device, when it is imported.

Its `GRU` runs on XLA tensors only, and takes no packed sequence. Its `clip_grad_norm_` reads from the device
for an infinite order, refuses `foreach`, and leaves gradients unclipped where torch's passes a NaN on.
"""


def restore() -> None:
    from torch import nn

    for owner, name in ((nn, "GRU"), (nn.utils, "clip_grad_norm_")):
        replacement = getattr(owner, name)
        setattr(owner, name, vars(replacement).get("_orig", replacement))
