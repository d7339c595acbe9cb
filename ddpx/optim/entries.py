"""Entries of `optimizer.state` whose storage is shared or sharded, but which act as ordinary tensors.

Each use gets an ordinary tensor with the entry's whole value, which is stored back afterwards. If a view of
it outlives the use, that is put off until the next update.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _get_scalar_dtype
from torch.utils._pytree import tree_leaves, tree_map_only

from ddpx import trace
from ddpx.backend import Backend
from ddpx.optim import packs
from ddpx.optim.partition import ParameterPartition
from ddpx.optim.rules import State
from ddpx.wrapper_tensor import WrapperTensor


def scalar(value: Any) -> Tensor:
    """A counter, as torch keeps it."""
    return torch.tensor(value, dtype=_get_scalar_dtype(), device="cpu")


def _users(tensor: Tensor) -> int:
    """How many tensors and arrays share its memory."""
    return torch._C._storage_Use_Count(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


class Entry(WrapperTensor):
    # The entries that the next update must look at, by identity. Its optimizer's state keeps this.
    touched: dict[int, "Entry"]
    # The value, while views of it may be in use.
    _borrowed: Tensor | None = None

    def _fetch(self) -> Tensor:
        raise NotImplementedError

    def _store(self, value: Tensor) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Store what was written through views. Later writes through them are lost."""
        self.flush()
        self._borrowed = None

    def flush(self) -> None:
        if self._borrowed is not None:
            self._store(self._borrowed)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in packs.METADATA_FUNCTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        trace.prevent_replay("uses the optimizer's state. Do that in a hook outside the step")
        if func == Tensor.data.__set__ and isinstance(args[0], Entry):  # type: ignore[attr-defined]
            func = Tensor.copy_
        entries = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, Entry)}
        values = {
            key: each._fetch() if each._borrowed is None else each._borrowed for key, each in entries.items()
        }
        users = {key: _users(value) for key, value in values.items()}
        args, kwargs = tree_map_only(Entry, lambda each: values[id(each)], (args, kwargs or {}))
        result = func(*args, **kwargs)
        for key, entry in entries.items():
            if entry._borrowed is not None or _users(values[key]) > users[key]:
                entry._borrowed, entry.touched[key] = values[key], entry
            else:
                entry._store(values[key])
        # An operator in place returns its argument, on which another may follow.
        by_value = {id(values[key]): entry for key, entry in entries.items()}
        if type(result) in (list, tuple):
            return type(result)(by_value.get(id(each), each) for each in result)
        return by_value.get(id(result), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


class Counter(Entry):
    """One parameter's `step`, or the like. On the device, those that are equal share a tensor."""

    shared: State
    key: str
    backend: Backend
    # What the user has set it to since the last update.
    written: float | None = None
    _read: float | None = None

    @classmethod
    def of(cls, key: str, backend: Backend, touched: dict[int, Entry]) -> "Counter":
        entry = cls.shaped((), _get_scalar_dtype(), torch.device("cpu"))
        entry.key, entry.backend, entry.touched = key, backend, touched
        return entry

    def _fetch(self) -> Tensor:
        self._read = float(self.backend.read([self.shared[self.key]])[0]) if self.written is None else None
        return scalar(self.written if self._read is None else self._read)

    def _store(self, value: Tensor) -> None:
        if self.written is not None or float(value) != self._read:
            self.written, self.touched[id(self)] = float(value), self


class ShardedEntry(Entry):
    """A tensor of which this rank keeps only `shard`. A use gathers it, so every rank must make it."""

    shard: Tensor
    partition: ParameterPartition
    backend: Backend
    parameter: Tensor

    @classmethod
    def of(
        cls,
        shard: Tensor,
        parameter: Tensor,
        partition: ParameterPartition,
        backend: Backend,
        touched: dict[int, Entry],
    ) -> "ShardedEntry":
        entry = cls.shaped(parameter.shape, shard.dtype, backend.device)
        entry.shard, entry.parameter = shard, parameter
        entry.partition, entry.backend, entry.touched = partition, backend, touched
        return entry

    def _fetch(self) -> Tensor:
        (shard,) = packs.on_host([self.shard], self.backend)
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self.backend.upload([whole.copy_(self.partition.state_to_save(shard, self.parameter))])[0]

    def _store(self, value: Tensor) -> None:
        shard = self.partition.state_to_keep(self.backend.read([value])[0])
        if isinstance(self.shard, packs.PackedEntry):
            self.shard.assign(shard)
        else:
            self.backend.write(self.shard, shard)
