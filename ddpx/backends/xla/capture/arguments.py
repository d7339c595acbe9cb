"""The signature of a step's arguments, which tells one kind of call from another."""

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from ddpx.backend import Reshaping
from ddpx.backends.xla.runtime import lazy

PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, np.generic, torch.dtype, torch.device)
Signature = tuple[tuple[str, Hashable], ...]


class TensorKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str
    requires_grad: bool


def _kind_of(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return TensorKind(
            tuple(leaf.shape), leaf.dtype, "xla" if lazy.on_device(leaf) else "cpu", leaf.requires_grad
        )
    return repr(leaf) if isinstance(leaf, PLAIN) else id(leaf)


def signature_of(leaves: dict[str, Any]) -> Signature:
    return tuple((name, _kind_of(leaf)) for name, leaf in leaves.items())


def _tensors(signature: Signature) -> dict[str, TensorKind]:
    return {name: kind for name, kind in signature if isinstance(kind, TensorKind)}


def tensor_changes(old: Signature, new: Signature) -> list[str]:
    """How the tensors among the arguments differ, in words."""
    before, after = map(_tensors, (old, new))
    changes = [
        f"{name} is {'new' if name in after else 'gone'}" for name in sorted(before.keys() ^ after.keys())
    ]
    for name in (name for name in after if name in before):
        changes += [
            f"{name} changed from {was} to {now}"
            for was, now in zip(before[name], after[name], strict=True)
            if was != now
        ]
    return changes


def reshapings(old: Signature, new: Signature) -> list[Reshaping] | None:
    """None if a tensor is new, or differs in more than its shape."""
    before, after = map(_tensors, (old, new))
    if any(name not in before or before[name][1:] != kind[1:] for name, kind in after.items()):
        return None
    shapes = ((kind.shape, after[name].shape if name in after else None) for name, kind in before.items())
    return [(was, now) for was, now in shapes if was != now]


def value_changes(old: Signature, new: Signature) -> list[str]:
    """How the plain values among the arguments differ, in words."""
    before = dict(old)
    return [
        f"{name} changed from {before[name]} to {kind}"
        for name, kind in new
        if isinstance(kind, str) and before.get(name, kind) != kind
    ]
