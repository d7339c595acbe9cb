"""Every device tensor that exists before a step, by where it is kept and by its buffer."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ddpx.trace import Guard
from ddpx.xla import lazy
from ddpx.xla.live_tensors import live_tensors, weakly
from ddpx.xla.step.python_state import Place, is_device_tensor
from ddpx.xla.step.recording import Source


class Item(NamedTuple):
    """A source as it was before the step touched it."""

    source: Source
    tensor: Callable[[], torch.Tensor | None] = lambda: None
    # Kept alive so that no new buffer takes its handle.
    value: torch.Tensor | None = None
    handle: int | None = None
    kind: Any = None

    def was_written(self, tensor: torch.Tensor) -> bool:
        if lazy.value_of(tensor) is not self.value or lazy.pending([tensor])[0]:
            return True
        return lazy.buffer_handles([tensor])[0] != self.handle


@dataclass
class Binding:
    """A graph's inputs, traced back to their sources."""

    inputs: list[Source] = field(default_factory=list)
    constants: list[torch.Tensor] = field(default_factory=list)
    donated: list[torch.Tensor] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _kind_of(value: Any) -> Any:
    return (value.shape, value.dtype, lazy.on_device(value)) if isinstance(value, torch.Tensor) else None


def _source_at(place: Place) -> Source:
    name, holder, key = place
    get = functools.partial(holder.get if isinstance(holder, dict) else holder.__getitem__, key)
    put = None if isinstance(holder, tuple) else functools.partial(operator.setitem, holder, key)
    return Source((id(holder), key), name, get, put)


class Inventory:
    """Take one while the device is idle."""

    def __init__(self, arguments: dict[str, Any], places: list[Place]) -> None:
        self.items: dict[Hashable, Item] = {}
        self._arguments = {
            name: Source(name, name, functools.partial(arguments.get, name)) for name in arguments
        }
        self._gradients: dict[int, Source] = {}
        # Those whose owner guards their shapes.
        self._vouched_for: set[Hashable] = set()
        # Covers what no walk of Python state could reach.
        everything = live_tensors()
        if any(lazy.pending(everything)):  # Views whose bases have changed.
            lazy.launch_pending()
            lazy.wait_for_device()
        everything = [tensor for tensor in everything if tensor._base is None]
        for tensor in everything:
            if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
                read, write = (functools.partial(access, tensor, "grad") for access in (getattr, setattr))
                self._gradients[id(tensor)] = Source((id(tensor), "grad"), "a gradient", read, write)
        sources = [*self._arguments.values(), *map(_source_at, places), *self._gradients.values()]
        placed = {id(source.get()) for source in sources}
        sources += [
            Source(id(t), "a tensor from outside", weakly(t)) for t in everything if id(t) not in placed
        ]
        for source in sources:
            self._add(source)

    def add(self, place: Place) -> None:
        self._add(_source_at(place))

    def add_owned(self, holder: dict[str, Any], key: str) -> None:
        self._add(source := _source_at(Place(key, holder, key)))
        self._vouched_for.add(source.key)

    def add_as_empty(self, place: Place) -> None:
        """For a place that holds a tensor after the step. If it is not listed, it held none before."""
        self.items.setdefault((source := _source_at(place)).key, Item(source))

    def _add(self, source: Source) -> None:
        if source.key in self.items:
            return
        if not is_device_tensor(tensor := source.get()):
            self.items[source.key] = Item(source)
        elif (unplaced := self.items.pop(id(tensor), None)) is not None:
            self.items[source.key] = unplaced._replace(source=source)
        else:
            try:
                handle = None if lazy.pending([tensor])[0] else lazy.buffer_handles([tensor])[0]
            except RuntimeError:  # Left over from an earlier step, which took its buffer.
                return
            self.items[source.key] = Item(
                source, weakly(tensor), lazy.value_of(tensor), handle, _kind_of(tensor)
            )

    def written(self) -> list[Item] | None:
        """One whole tensor for each storage that the step wrote to, or None if some storage has none."""
        whole: dict[int, Item] = {}
        partial: set[int] = set()
        for item in self.items.values():
            tensor = item.tensor()
            if tensor is None or tensor._base is not None or not item.was_written(tensor):
                continue
            if tensor.nbytes == tensor.untyped_storage().nbytes():
                whole.setdefault(storage_of(tensor), item)
            else:
                partial.add(storage_of(tensor))
        if not partial <= whole.keys():
            return None
        # In the order of the writes, which does not depend on how each tensor was found.
        return sorted(whole.values(), key=lambda item: lazy.creation_order(item.tensor()))  # type: ignore[arg-type]

    def misses_a_result(self, outputs: list[torch.Tensor], written: list[Item]) -> bool:
        """Whether a tensor outside `outputs` still needs the graph, or a buffer that the graph will take."""
        with torch._C.DisableTorchFunction():
            # Views of these are made again from the new values, when they are next used.
            renewed = {storage_of(tensor) for item in written if (tensor := item.tensor()) is not None}
            renewed.update(map(storage_of, outputs))
            others = [tensor for tensor in live_tensors() if storage_of(tensor) not in renewed]
            if any(lazy.pending(others)):
                return True
            with contextlib.suppress(RuntimeError):
                earlier = {id(item.tensor()) for item in self.items.values()}
                copies = lazy.buffer_handles([tensor for tensor in others if id(tensor) not in earlier])
                return not {item.handle for item in written}.isdisjoint(copies)
        return False

    def bind(
        self,
        buffers: list[torch.Tensor],
        made: dict[int, Source],
        written: list[Item],
        replaced: list[Source],
    ) -> Binding:
        """`made` has the sources, by handle, of the inputs that are made anew for each launch."""
        holders: dict[int | None, list[Item]] = {}
        for item in self.items.values():
            holders.setdefault(item.handle, []).append(item)
        donatable = {item.handle for item in written if item.source.key not in self._arguments}
        used, binding = [*written, *(self.items[source.key] for source in replaced)], Binding()
        for buffer, handle in zip(buffers, lazy.buffer_handles(buffers), strict=True):
            if handle in made:
                binding.inputs.append(made[handle])
            elif sharing := holders.get(handle):
                binding.inputs.append(sharing[0].source)
                used.append(sharing[0])
                storages = {storage_of(tensor) for item in sharing if (tensor := item.tensor()) is not None}
                if handle in donatable and len(storages) == 1:
                    binding.donated.append(buffer)
                binding.guards += self._sharing_guards([item.source for item in sharing])
            else:
                binding.constants.append(buffer)
                binding.inputs.append(Source("constant", "a constant", functools.partial(_identity, buffer)))
        binding.guards[:0] = self._presence_guards(used)
        return binding

    def _sharing_guards(self, sources: list[Source]) -> list[Guard]:
        """The graph has one parameter for all of these, which is right only while they stay one buffer."""
        placed = [
            sources[0],
            *(source for source in sources[1:] if source.set or source.key in self._arguments),
        ]
        if len(placed) == 1:
            return []

        def share_a_buffer() -> bool:
            return len(set(lazy.buffer_handles([source.get() for source in placed]))) == 1

        return [(f"whether {placed[0].name} and {placed[1].name} are one tensor", share_a_buffer, True)]

    def _presence_guards(self, used: list[Item]) -> list[Guard]:
        guarded: dict[Hashable, Item] = {}
        for item in used:
            tensor, key = item.tensor(), item.source.key
            # A parameter in a module is watched with the Python state, and arguments have their signature.
            is_watched = isinstance(tensor, torch.nn.Parameter) and item.source.set is not None
            if not is_watched and key not in self._vouched_for and key not in self._arguments:
                guarded[key] = item
            if (gradient := self._gradients.get(id(tensor))) and gradient.key in self.items:
                guarded[gradient.key] = self.items[gradient.key]
        return [
            (f"the shape or presence of {item.source.name}", _reading_kind(item.source.get), item.kind)
            for item in guarded.values()
        ]


def _reading_kind(get: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: _kind_of(get())


def _identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
