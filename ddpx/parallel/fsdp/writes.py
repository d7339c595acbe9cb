"""Notices the writes that a tensor's version counter does not show, above all those through `data`."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ddpx.patches import Changes, Span, patch
from ddpx.wrapper_tensor import AroundField, storage_of


class Watcher(Protocol):
    def before_write(self) -> None: ...


# By the identity of a storage, and then their own. A weak dictionary's callbacks would prevent replay.
_watchers: dict[int, dict[int, weakref.ref[Watcher]]] = {}
# Each sees `tensor.data = value` first, and returns True if it has made the assignment itself.
assigners: list[Callable[[Tensor, Tensor], bool]] = []


def watch(tensor: Tensor, watcher: Watcher) -> None:
    """Tell `watcher`, if it is still alive, before the next announced write to the tensor's storage."""
    data_field.keep()
    storage, key = id(storage_of(tensor)), id(watcher)

    def forget(_: Any) -> None:
        _watchers.get(storage, {}).pop(key, None)
        if not _watchers.get(storage):
            _watchers.pop(storage, None)

    _watchers.setdefault(storage, {})[key] = weakref.ref(watcher, forget)


def announce(tensor: Tensor) -> None:
    """The tensor's storage is about to be written to."""
    if _watchers and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        with torch._C.DisableTorchFunction():
            for reference in _watchers.pop(id(storage_of(tensor)), {}).values():
                if (watcher := reference()) is not None:
                    watcher.before_write()


@patch(
    "`Tensor.data`, from the first sharded tensor, checkpointed block or meta block",
    Span.PROCESS,
    "A write through it leaves no trace, and a sharded tensor has no memory to give. They can outlive a run",
)
def data_field(changes: Changes) -> None:
    stock: Any = torch._C.TensorBase.data

    def get(tensor: Tensor) -> Tensor:
        announce(tensor)
        with torch._C.DisableTorchFunction():
            is_meta = tensor.is_meta
        # A meta tensor has no values, so its version is the only evidence of a write.
        return tensor.detach() if is_meta else stock.__get__(tensor)

    def assign(tensor: Tensor, value: Tensor) -> None:
        if not any(assigner(tensor, value) for assigner in assigners):
            stock.__set__(tensor, value)

    changes.set(Tensor, "data", AroundField(stock, get, assign))
