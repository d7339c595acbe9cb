"""Tensors inside containers."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def map_instances(value: Any, cls: type, function: Callable[[Any], Any]) -> Any:
    """Copy nested containers, with `function` applied to each instance of `cls`.

    Unlike pytree, it enters subclasses and keeps their attributes, such as a state dict's `_metadata`.
    """
    if isinstance(value, cls):
        return function(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_instances(item, cls, function)
        return result
    if isinstance(value, list | tuple):
        items = [map_instances(item, cls, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return map_instances(value, torch.Tensor, function)


class TiedCopies:
    """Keeps the copies of a tied weight one tensor. Keep the originals alive while it is in use."""

    def __init__(self) -> None:
        self._first: dict[Any, torch.Tensor] = {}

    def share(self, original: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        storage = original.untyped_storage()
        if original.nbytes != storage.nbytes():
            return copy
        first = self._first.setdefault((storage._cdata, original.shape, original.dtype), copy)
        # XLA's views have no true strides, so only the values tell a square weight from its transpose.
        return first if first is copy or torch.equal(first, copy) else copy
