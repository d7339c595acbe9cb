"""Changes a tensor's kind in place, so that ties, optimizers and hooks still refer to it."""

import torch
from torch import Tensor, nn

from ddpx.optim import mirror


def swap(tensor: Tensor, other: Tensor) -> None:
    """Swap two tensors' contents and classes. Each Python object keeps its attributes and hooks."""
    with torch._C.DisableTorchFunction():
        other.requires_grad = tensor.requires_grad
        torch._C._swap_tensor_impl(tensor, other)  # type: ignore[attr-defined]
        tensor.__class__, other.__class__ = type(other), type(tensor)
        for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(tensor, hooks):
                setattr(tensor, hooks, getattr(tensor, hooks))


def make_sharded(tensor: Tensor, sharded: Tensor) -> None:
    mirror.unmark(tensor)
    attributes = vars(sharded) | ({"_is_param": True} if isinstance(tensor, nn.Parameter) else {})
    swap(tensor, sharded)
    vars(tensor).update(attributes)


def make_plain(sharded: Tensor, values: Tensor) -> None:
    kind = type(sharded)
    swap(sharded, nn.Parameter(values, False) if isinstance(sharded, nn.Parameter) else values.detach())
    for name in {*vars(kind), *kind.__annotations__, "_is_param"} & vars(sharded).keys():
        del vars(sharded)[name]
