"""Every device tensor that exists before a step, with its storage and its buffer."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.backends.xla.runtime import lazy


class TensorSnapshot(NamedTuple):
    """A tensor as it was before the step touched it."""

    reference: "weakref.ref[Tensor]"
    storage: int
    writes: int
    shape: torch.Size
    value: int
    # None for a view whose base has changed since it was computed.
    handle: int | None


def handles_of(values: list[Tensor]) -> list[int | None]:
    """Each value's buffer handle. None for a value that is pending, or whose buffer an earlier step took."""
    ready = [i for i, is_pending in enumerate(lazy.pending(values)) if not is_pending]
    handles: dict[int, int] = {}
    try:
        handles.update(zip(ready, lazy.buffer_handles([values[i] for i in ready]), strict=True))
    except RuntimeError:
        for i in ready:
            with contextlib.suppress(RuntimeError):
                (handles[i],) = lazy.buffer_handles([values[i]])
    return list(map(handles.get, range(len(values))))


def gradients_of(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each gradient with its owner. It may have no Python object yet, so `live_tensors` may miss it."""
    pairs = ((tensor, tensor.grad) for tensor in tensors if tensor.is_leaf)
    return [
        (owner, gradient) for owner, gradient in pairs if gradient is not None and lazy.on_device(gradient)
    ]


class InputSnapshot:
    """Take it after a sync, when no tensor is pending."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._found: dict[int, TensorSnapshot] = {}
        self.by_storage: dict[int, list[TensorSnapshot]] = {}
        self.by_handle: dict[int | None, list[TensorSnapshot]] = {}
        # Kept so that no new buffer takes the handle of one that the step lets go.
        self.buffers: list[Tensor] = []
        self.add([*tensors, *(gradient for _, gradient in gradients_of(tensors))])

    def add(self, tensors: list[Tensor]) -> None:
        tensors = list({id(each): each for each in tensors if self.find(each) is None}.values())
        values = list(map(lazy.value_of, tensors))
        handles = handles_of(values)
        with lazy.bare_results():
            self.buffers += lazy.graph_inputs(
                [v for v, h in zip(values, handles, strict=True) if h is not None]
            )
        for tensor, value, handle in zip(tensors, values, handles, strict=True):
            storage, writes = lazy.storage_of(tensor), lazy.writes_to(tensor)
            found = TensorSnapshot(
                weakref.ref(tensor), storage, writes, tensor.shape, lazy.creation_order(value), handle
            )
            self._found[id(tensor)] = found
            self.by_storage.setdefault(storage, []).append(found)
            self.by_handle.setdefault(handle, []).append(found)

    def add_uploaded(self, value: Any) -> None:
        """State that is born in a step is an input from the start, as it will be in the next."""
        is_new = isinstance(value, Tensor) and lazy.on_device(value) and self.find(value) is None
        if is_new and torch._is_functional_tensor(value) and not lazy.pending([value])[0]:
            self.add([value])

    def find(self, tensor: Tensor) -> TensorSnapshot | None:
        found = self._found.get(id(tensor))
        return found if found is not None and found.reference() is tensor else None
