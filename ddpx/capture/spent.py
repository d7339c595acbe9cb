"""Finds the tensors whose backward pass has run. A step leaves those detached, replayed or not."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def nodes_of(roots: Iterable[Any]) -> list[Any]:
    """The autograd nodes at which a backward pass from these tensors or edges starts."""
    return [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]


def _ancestors(nodes: list[Any]) -> Iterator[Any]:
    """The autograd nodes that `nodes` come from, but for the leaves' nodes, which outlive a backward pass."""
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            yield node
            nodes += [parent for parent, _ in node.next_functions]


def among(tensors: list[Tensor], roots: list[Any]) -> list[Tensor]:
    """The tensors whose history the backward passes from `roots` have freed, at least in part."""
    if not roots or all(tensor.grad_fn in roots for tensor in tensors):
        return tensors if roots else []
    freed = set(_ancestors(list(roots)))
    return [tensor for tensor in tensors if not freed.isdisjoint(_ancestors([tensor.grad_fn]))]


def detach(tensors: Iterable[Tensor]) -> None:
    """Unlike `detach_`, it works on views."""
    for tensor in tensors:
        torch._C._swap_tensor_impl(tensor, tensor.detach())  # type: ignore[attr-defined]
