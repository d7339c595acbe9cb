"""Find every XLA tensor that Python can reach, which torch_xla offers no call for.

Scanning the heap takes about 0.1 s with torch loaded, so that is done once. Every later object starts
in the collector's youngest generation, which is small enough to scan before each collection.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

_known: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def remember(objects: Iterable[Any]) -> None:
    tensors = [found for found in objects if issubclass(type(found), torch.Tensor)]
    if tensors:
        with torch._C.DisableTorchFunction():
            _known.update({id(tensor): tensor for tensor in tensors if tensor.is_xla})


def _before_collection(phase: str, _: dict[str, int]) -> None:
    if phase == "start":
        remember(gc.get_objects(generation=0))


def live_tensors() -> list[torch.Tensor]:
    if _before_collection in gc.callbacks:
        remember(gc.get_objects(generation=0))
    else:
        gc.callbacks.append(_before_collection)
        remember(gc.get_objects())
    with torch._C.DisableTorchFunction():
        tensors = [tensor for reference in _known.valuerefs() if (tensor := _follow(reference)) is not None]
        return [tensor for tensor in tensors if tensor.is_xla and torch._is_functional_tensor(tensor)]


def weakly(tensor: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """A weak reference that is safe to follow."""
    return functools.partial(_follow, weakref.ref(tensor))


def _follow(reference: "weakref.ref[torch.Tensor]") -> torch.Tensor | None:
    if (tensor := reference()) is not None:
        # A tensor that only C++ still held must hand ownership back to Python.
        torch.Tensor._fix_weakref(tensor)  # type: ignore[attr-defined]
    return tensor
