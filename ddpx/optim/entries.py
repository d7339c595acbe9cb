"""Entries of `optimizer.state` whose storage is shared or sharded, but which act as ordinary tensors.

Each use gets a `Mirror` of the entry's whole value, so writes arrive, through views too.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import _get_scalar_dtype
from torch.utils._pytree import tree_leaves, tree_map_only

from ddpx import trace
from ddpx.backend import Backend
from ddpx.optim import packs
from ddpx.optim.mirror import mirrored
from ddpx.optim.partition import ParameterPartition
from ddpx.optim.rules import State
from ddpx.wrapper_tensor import WrapperTensor, needs_no_values


def scalar(value: Any) -> Tensor:
    """A counter, as torch keeps it."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=_get_scalar_dtype(), device="cpu")


class Entry(WrapperTensor):
    """It is the source of its own mirrors."""

    backend: Backend

    def stamp(self) -> Hashable:
        raise NotImplementedError

    def read(self) -> Tensor:
        """A new copy of the whole value, on the host."""
        raise NotImplementedError

    def write(self, values: Tensor) -> None:
        raise NotImplementedError

    def _mirror(self) -> Tensor:
        with torch.inference_mode(False):
            return mirrored(self.read() if self.is_cpu else self.backend.upload([self.read()])[0], self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_no_values(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        trace.prevent_replay("uses the optimizer's state. Do that in a hook outside the step")
        if func == Tensor.data.__set__ and isinstance(args[0], Entry):  # type: ignore[attr-defined]
            func = Tensor.copy_
        entries = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, Entry)}
        mirrors = {key: each._mirror() for key, each in entries.items()}
        args, kwargs = tree_map_only(Entry, lambda each: mirrors[id(each)], (args, kwargs or {}))
        result = func(*args, **kwargs)
        # An operator in place returns its argument, and `state["step"] += 1` must leave the entry there.
        by_mirror = {id(mirrors[key]): entry for key, entry in entries.items()}
        if type(result) in (list, tuple):
            return type(result)(by_mirror.get(id(each), each) for each in result)
        return by_mirror.get(id(result), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


class Counter(Entry):
    """One parameter's `step`, or the like. On the device, those that are equal share a tensor."""

    shared: State
    key: str
    # What the user has set it to since the last update.
    written: float | None = None
    # The optimizer's counters that were written to since the last update, by identity.
    touched: dict[int, "Counter"]

    @classmethod
    def of(cls, key: str, backend: Backend, touched: dict[int, "Counter"]) -> "Counter":
        entry = cls.shaped((), _get_scalar_dtype(), torch.device("cpu"))
        entry.key, entry.backend, entry.touched = key, backend, touched
        return entry

    def stamp(self) -> Hashable:
        return self.written, packs.stamp_of(self.shared[self.key])

    def read(self) -> Tensor:
        if self.written is not None:
            return scalar(self.written)
        return scalar(float(self.backend.read([self.shared[self.key]])[0]))

    def write(self, values: Tensor) -> None:
        self.written, self.touched[id(self)] = float(values), self


class ShardedEntry(Entry):
    """A tensor of which this rank keeps only `shard`. A use gathers it, so every rank must make it."""

    shard: Tensor
    partition: ParameterPartition
    parameter: Tensor

    @classmethod
    def of(
        cls, shard: Tensor, parameter: Tensor, partition: ParameterPartition, backend: Backend
    ) -> "ShardedEntry":
        entry = cls.shaped(parameter.shape, shard.dtype, backend.device)
        entry.shard, entry.parameter, entry.partition, entry.backend = shard, parameter, partition, backend
        return entry

    def stamp(self) -> Hashable:
        return packs.stamp_of(self.shard)

    def read(self) -> Tensor:
        (shard,) = packs.on_host([self.shard], self.backend)
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return whole.copy_(self.partition.state_to_save(shard, self.parameter))

    def write(self, values: Tensor) -> None:
        packs.write(self.shard, self.partition.state_to_keep(self.backend.read([values])[0]), self.backend)


class SavedEntry(NamedTuple):
    """The source of a tensor in `optimizer.state_dict()`: an entry, for as long as the optimizer has it."""

    entry: Callable[[], Any]
    backend: Backend
    # Whether the tensor is the entry's whole value, or only what this rank stores of it.
    is_whole: bool

    def stamp(self) -> Hashable:
        if (entry := self.entry()) is None:
            return None
        return entry.stamp() if isinstance(entry, Entry) else packs.stamp_of(entry)

    def read(self) -> Tensor:
        return (
            self.entry().read() if self.is_whole else packs.on_host([stored(self.entry())], self.backend)[0]
        )

    def write(self, values: Tensor) -> None:
        if self.is_whole:
            self.entry().write(values)
        else:
            packs.write(stored(self.entry()), values.clone(), self.backend)


def stored(value: Any) -> Any:
    """What this rank holds of an entry."""
    return value.shard if isinstance(value, ShardedEntry) else value
