"""A step's arguments as named leaves, and the signature that tells one kind of call from another."""

import dataclasses
import enum
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ddpx.runtime import xla

PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, np.generic, torch.dtype, torch.device)
Signature = tuple[tuple[str, Hashable], ...]


class TensorKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str
    requires_grad: bool


def named_leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves by the expressions that reach them, such as `batch["ids"]`."""
    leaves: dict[str, Any] = {}

    def visit(name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            leaves[name] = value
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                visit(f"{name}[{index}]", item)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                visit(f'{name}["{key}"]' if isinstance(key, str) else f"{name}[{key!r}]", item)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            for field in dataclasses.fields(value):
                visit(f"{name}.{field.name}", getattr(value, field.name))
        else:
            leaves[name] = value

    for name, value in arguments.items():
        visit(name, value)
    return leaves


def _kind_of(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return TensorKind(
            tuple(leaf.shape), leaf.dtype, "xla" if xla.on_device(leaf) else "cpu", leaf.requires_grad
        )
    return repr(leaf) if isinstance(leaf, PLAIN) else id(leaf)


def signature_of(leaves: dict[str, Any]) -> Signature:
    return tuple((name, _kind_of(leaf)) for name, leaf in leaves.items())


def tensor_changes(old: Signature, new: Signature) -> list[str]:
    """How the tensors among the arguments differ, in words."""
    before, after = (
        {name: kind for name, kind in each if isinstance(kind, TensorKind)} for each in (old, new)
    )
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


def value_changes(old: Signature, new: Signature) -> list[str]:
    """How the plain values among the arguments differ, in words."""
    before = dict(old)
    return [
        f"{name} changed from {before[name]} to {kind}"
        for name, kind in new
        if isinstance(kind, str) and before.get(name, kind) != kind
    ]
