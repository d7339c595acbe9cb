"""Find every XLA tensor that Python can reach, which torch_xla offers no call for.

Scanning the heap takes about 0.1 s with torch loaded, so that is done once at most. Every later object
starts in the collector's youngest generation, which is small enough to scan before each collection.
"""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ddpx.runtime import xla

_known: dict[int, "weakref.ref[torch.Tensor]"] = {}
_is_tensor_type = functools.partial(type.__subclasscheck__, torch.Tensor)


def remember(objects: list[Any]) -> None:
    """Take note of the XLA tensors among `objects`, and empty the list."""
    tensors = itertools.compress(objects, map(_is_tensor_type, map(type, objects)))
    # One call into C does it all. Were the GIL passed on, another thread could free a tensor that is listed.
    references = itertools.chain(map(weakref.ref, filter(xla.on_device, tensors)), iter(objects.clear, None))
    with torch._C.DisableTorchFunction():
        found: list[Any] = list(references)
    _known.update(zip(map(id, found), found, strict=True))


def _before_collection(phase: str, collection: dict[str, int]) -> None:
    if phase == "start":
        remember(gc.get_objects(generation=0))
        if collection["generation"] == 2:
            _forget_the_dead()


def _forget_the_dead() -> None:
    for key in [key for key, reference in list(_known.items()) if reference() is None]:
        _known.pop(key, None)


def start_tracking() -> None:
    """Called before XLA starts, this saves the scan of the heap."""
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
        if xla.is_started():
            remember(gc.get_objects())


def live_tensors() -> list[torch.Tensor]:
    start_tracking()
    remember(gc.get_objects(generation=0))
    _forget_the_dead()
    with torch._C.DisableTorchFunction():
        tensors = [tensor for known in list(_known.values()) if (tensor := _follow(known)) is not None]
        return [tensor for tensor in tensors if xla.on_device(tensor) and torch._is_functional_tensor(tensor)]


def weakly(tensor: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """A weak reference that is safe to follow."""
    return functools.partial(_follow, weakref.ref(tensor))


def _follow(reference: "weakref.ref[torch.Tensor]") -> torch.Tensor | None:
    if (tensor := reference()) is not None:
        # A tensor that only C++ still held must hand ownership back to Python.
        torch.Tensor._fix_weakref(tensor)  # type: ignore[attr-defined]
    return tensor
