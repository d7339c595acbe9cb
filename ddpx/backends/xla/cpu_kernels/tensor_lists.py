"""Operators on a whole list of tensors, such as a model's gradients.

XLA would compile a kernel or more for each tensor, and those would be most of a step's kernels.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import call, is_worth_a_call, like, supported
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten

# A larger tensor's operator is worth fusing with its neighbours, and working in place.
_LARGEST = 2**14
# Fewer take less time to compile than a run's calls into Python would.
_FEWEST = 8


def _run_norms(*arguments: Any) -> None:
    *tensors, norms = arguments
    torch.stack(torch._foreach_norm(tensors), out=norms)


def _norms(tensors: Sequence[Tensor], order: Any = 2, dtype: torch.dtype | None = None) -> Any:
    first = tensors[0]
    if (
        order != 2
        or dtype not in (None, first.dtype)
        or not supported(*tensors)
        or not is_worth_a_call(*tensors)
    ):
        return NotImplemented
    (norms,) = call(_run_norms, tensors, [((len(tensors),), first.dtype)], widens=False)
    return aten.unbind_copy.int(norms)


def _run_scaled(factor: Tensor, *arguments: Tensor) -> None:
    tensors, outputs = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
    torch._foreach_copy_(outputs, tensors)
    torch._foreach_mul_(outputs, factor)


def _scaled(tensors: Sequence[Tensor], factor: Tensor) -> Any:
    small = {i: each for i, each in enumerate(tensors) if each.numel() <= _LARGEST}
    if len(small) < _FEWEST or factor.dim() or not supported(factor, *small.values()):
        return NotImplemented
    made = call(_run_scaled, [factor, *small.values()], list(map(like, small.values())), widens=False)
    scaled = dict(zip(small, made, strict=True))
    return [scaled[i] if i in scaled else each * factor for i, each in enumerate(tensors)]


def _scale(tensors: Sequence[Tensor], factor: Tensor) -> Any:
    """In place, as clipping does. Where tensors share memory, one product must see another's result."""
    every = [factor, *tensors]
    if torch.is_grad_enabled() or factor.dim() or any(type(each) is not Tensor for each in every):
        return NotImplemented
    if not supported(*every) or len(set(map(lazy.storage_of, every))) < len(every):
        return NotImplemented
    torch._foreach_copy_(list(tensors), torch._foreach_mul(list(tensors), factor))
    return None


def _run_split(flat: Tensor, *arguments: Any) -> None:
    *parts, sizes = arguments
    pieces = flat.split_with_sizes(sizes)
    torch._foreach_copy_(
        parts, [each for each, size in zip(pieces, sizes, strict=True) if 0 < size <= _LARGEST]
    )


def _split(flat: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    small = [((size,), flat.dtype) for size in sizes if 0 < size <= _LARGEST]
    is_valid = flat.dim() == 1 and dim in (0, -1) and sum(sizes) == len(flat)
    if len(small) < _FEWEST or not is_valid or min(sizes) < 0 or not supported(flat):
        return NotImplemented
    parts = iter(call(_run_split, [flat], small, tuple(sizes), widens=False))
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [next(parts) if 0 < b - a <= _LARGEST else torch.slice_copy(flat, 0, a, b) for a, b in spans]


OVERRIDES = (
    Override(aten._foreach_norm.Scalar, "XLA", _norms),
    Override(aten._foreach_mul.Tensor, "XLA", _scaled),
    Override(aten._foreach_mul_.Tensor, "AutogradXLA", _scale),
    Override(aten.split_with_sizes_copy.default, "XLA", _split),
)
