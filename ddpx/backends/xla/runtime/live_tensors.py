"""Find every XLA tensor that Python can reach, which torch_xla offers no call for.

Scanning the heap takes about 0.1 s with torch loaded, so that is done once a run. Every later object
starts in the collector's youngest generation, which is small enough to scan before each collection.

A scan also meets tensors that only C++ owns, such as those of a collective that has just ended. If another
thread frees one while it is listed, torch warns and leaves the reference dangling. So such references are
taken and dropped within one call into C, during which the GIL stays with this thread.
"""

import collections
import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ddpx.backends.xla.runtime import lazy
from ddpx.patches import Changes, Span, patch

_FROZEN_BY_PYTHON = 1000
_known: dict[int, "weakref.ref[torch.Tensor]"] = {}
_is_tensor_type = functools.partial(type.__subclasscheck__, torch.Tensor)


def remember(tensors: Iterable[torch.Tensor]) -> None:
    """Take note of tensors that came to XLA too late in their lives for a scan to find them."""
    _note([weakref.ref(tensor) for tensor in tensors if lazy.on_device(tensor)])


def _note(references: list["weakref.ref[torch.Tensor]"]) -> None:
    _known.update(zip(map(id, references), references, strict=True))


def _scan(generation: int | None) -> None:
    objects: list[Any] = []
    tensors: list[torch.Tensor] = []
    references: list[weakref.ref[torch.Tensor]] = []
    is_tensor = map(_is_tensor_type, map(type, objects))
    lazy_steps = [
        (objects.extend, itertools.chain.from_iterable(map(gc.get_objects, [generation]))),
        (tensors.extend, filter(lazy.on_device, itertools.compress(objects, is_tensor))),
        (objects.clear,),  # Now, since making a weak reference can start a collection.
        (references.extend, map(weakref.ref, tensors)),
        (tensors.clear,),
    ]
    with torch._C.DisableTorchFunction():
        collections.deque(itertools.starmap(operator.call, lazy_steps), maxlen=0)
    _note(references)


def _before_collection(phase: str, collection: dict[str, int]) -> None:
    if phase == "start":
        _scan(generation=0)
        if collection["generation"] == 2:
            _forget_the_dead()


def _forget_the_dead() -> None:
    known = _known.copy()
    is_dead = map(operator.is_, map(operator.call, known.values()), itertools.repeat(None))
    for key in itertools.compress(known, is_dead):
        _known.pop(key, None)


@patch("A callback of the garbage collector", Span.RUN, "A launch must know every live XLA tensor")
def tracking(changes: Changes) -> None:
    """The callback is installed at the first call of `live_tensors`."""
    freeze = gc.freeze

    def note_and_freeze() -> None:
        _scan(generation=0)
        freeze()

    def stop() -> None:
        gc.callbacks[:] = [callback for callback in gc.callbacks if callback is not _before_collection]
        _known.clear()

    changes.set(gc, "freeze", note_and_freeze)
    changes.callback(stop)


def live_tensors() -> list[torch.Tensor]:
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
        # A scan passes frozen objects by.
        if was_frozen := gc.get_freeze_count() > _FROZEN_BY_PYTHON:
            gc.unfreeze()
        _scan(generation=None)
        if was_frozen:
            gc.freeze()
    _scan(generation=0)
    _forget_the_dead()
    with torch._C.DisableTorchFunction():
        tensors = [tensor for known in list(_known.values()) if (tensor := _follow(known)) is not None]
        return [
            tensor for tensor in tensors if lazy.on_device(tensor) and torch._is_functional_tensor(tensor)
        ]


def _follow(reference: "weakref.ref[torch.Tensor]") -> torch.Tensor | None:
    if (tensor := reference()) is not None:
        # A tensor that only C++ still held must hand ownership back to Python.
        torch.Tensor._fix_weakref(tensor)  # type: ignore[attr-defined]
    return tensor
