"""An optimizer's state on the device, and its way to and from torch's own layout.

Three things differ on the device. Parameters that always step together share one tensor for each counter, so
that bias corrections are traced once for all of them. Other tensors are this rank's shards, and those of
small parameters are packed. `optimizer.state` shows none of this, and is the user's to edit: each update
first adopts the entries that were added or replaced since the last one.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ddpx import trace
from ddpx.backend import Backend
from ddpx.errors import DDPXError
from ddpx.optim import packs
from ddpx.optim.entries import Counter, Entry, SavedEntry, ShardedEntry, scalar, stored
from ddpx.optim.mirror import Mirror, mirrored
from ddpx.optim.packs import Pack, PackedEntry
from ddpx.optim.partition import ParameterPartition
from ddpx.optim.rules import Rule, Settings, State
from ddpx.wrapper_tensor import WrapperTensor, storage_of

# torch has no such counter, so `optimizer.state` does not show it. It is 0 until the momentum has started.
_SGD_COUNTER = "momentum_steps"
Cohort = tuple[State, list[nn.Parameter]]


class DeviceState:
    def __init__(self, rule: Rule, backend: Backend) -> None:
        self.rule, self._backend = rule, backend
        self.partition = ParameterPartition()
        # Changes whenever a recorded step may no longer know where the state is.
        self.layout_version = 0
        self.pack_of: dict[nn.Parameter, Pack] = {}
        self.touched: dict[int, Counter] = {}
        # The rule's entries of each parameter's state, as the last update left them.
        self._shown: dict[nn.Parameter, State] = {}
        self._counters: dict[nn.Parameter, State] = {}

    def cohorts(self, optimizer: Optimizer, group: Settings, stepping: list[nn.Parameter]) -> list[Cohort]:
        """Put the state of `stepping` on the device, and group them by the counters that they share."""
        self._take_in_edits(optimizer, group, stepping)
        for parameter in stepping:
            self._declare(optimizer.state[parameter], parameter)
        for pack in self.packs(stepping):
            for name in pack.buffers:
                trace.state(pack.buffers, name)
        members: dict[int, list[nn.Parameter]] = {}
        for parameter in stepping:
            members.setdefault(id(self._counters[parameter]), []).append(parameter)
        cohorts = [(self._counters[parameters[0]], parameters) for parameters in members.values()]
        for counters, _ in cohorts:
            for name in counters:
                trace.state(counters, name)
        is_stepping = set(stepping)
        copies: dict[int, State] = {}
        for parameter, counters in self._counters.items():
            if id(counters) in members and parameter not in is_stepping:
                if id(counters) not in copies:
                    copies[id(counters)] = {name: value + 0 for name, value in counters.items()}
                self._share_counters(parameter, copies[id(counters)])
        return cohorts

    def buffers_of(self, parameter: nn.Parameter) -> State:
        """This rank's tensors, apart from the counters."""
        shown = self._shown[parameter]
        return {name: stored(shown[name]) for name in sorted(shown.keys() - self._counters[parameter].keys())}

    def packs(self, parameters: Iterable[nn.Parameter]) -> list[Pack]:
        return list(dict.fromkeys(filter(None, map(self.pack_of.get, parameters))))

    def drop_untouched(self, optimizer: Optimizer) -> None:
        """Drop the unsharded state that Adagrad's constructor makes. The first update makes it again."""
        if isinstance(optimizer, torch.optim.Adagrad):
            for parameter, state in list(optimizer.state.items()):
                if state.keys() == {"step", "sum"} and state["step"] == 0 and not state["sum"]._version:
                    del optimizer.state[parameter]

    def settle(self) -> None:
        """Before an update: counters that the user has written to may no longer share a tensor."""
        self.layout_version += bool(self.touched)
        self.touched.clear()

    def _declare(self, state: State, parameter: nn.Parameter) -> None:
        for name, value in self._shown[parameter].items():
            trace.state(state, name)
            if isinstance(value, ShardedEntry) and parameter not in self.pack_of:
                trace.state(vars(value), "shard")

    # Adopting the user's edits

    def _take_in_edits(self, optimizer: Optimizer, group: Settings, stepping: list[nn.Parameter]) -> None:
        """Adopt new or edited entries. Equal members and counters still give the same graph as before."""
        first = self.rule.counters(group)

        def is_intact(parameter: nn.Parameter) -> bool:
            state, shown = optimizer.state.get(parameter) or {}, self._shown.get(parameter)
            return (
                shown is not None
                and shown.keys() >= self.rule.buffers(group, self.partition.shape_of(parameter)).keys()
                and (
                    parameter in self.pack_of
                    or not any(isinstance(stored(v), PackedEntry) for v in shown.values())
                )
                and all(state.get(name) is value for name, value in shown.items())
                and not any(isinstance(each, Counter) and each.written is not None for each in shown.values())
            )

        if not (edited := [parameter for parameter in stepping if not is_intact(parameter)]):
            return
        if any(parameter in self._shown for parameter in edited):
            # All are laid out anew, so that counters which have become equal are shared again.
            wanted = {
                *stepping,
                *(each for each in group["params"] if each in self._shown and is_intact(each)),
            }
            edited = [parameter for parameter in group["params"] if parameter in wanted]
        counts = self._counter_values(optimizer, edited, first)
        self._unpack(self.packs(edited))
        # Uploaded, not traced, so that the first step is the same graph as the second.
        shared: dict[tuple[float, ...], State] = {}
        for parameter, values in zip(edited, counts, strict=True):
            if values not in shared:
                uploaded = self._backend.upload([scalar(value) for value in values])
                shared[values] = dict(zip(first, uploaded, strict=True))
            self._show(optimizer, group, parameter)
            self._share_counters(parameter, shared[values])
            for entry in self._shown[parameter].values():
                if isinstance(entry, Counter):
                    entry.written = None
        self._upload(edited, optimizer, group)

    def _counter_values(
        self, optimizer: Optimizer, parameters: list[nn.Parameter], first: dict[str, float]
    ) -> list[tuple[float, ...]]:
        read: dict[int, float] = {}

        def number(value: Any) -> float:
            if isinstance(value, Counter):
                value = value.shared[value.key] if value.written is None else value.written
            if isinstance(value, Tensor) and id(value) not in read:
                read[id(value)] = float(self._backend.read([value])[0])
            return read[id(value)] if isinstance(value, Tensor) else float(value)

        def value_of(parameter: nn.Parameter, name: str) -> float:
            state = optimizer.state.get(parameter) or {}
            if name != _SGD_COUNTER:
                return first[name] if state.get(name) is None else number(state[name])
            if (momentum := state.get("momentum_buffer")) is None:
                return 0.0
            is_ours = self._shown.get(parameter, {}).get("momentum_buffer") is momentum
            return min(number(self._counters[parameter][name]), 1.0) if is_ours else 1.0

        return [tuple(value_of(parameter, name) for name in first) for parameter in parameters]

    def _show(self, optimizer: Optimizer, group: Settings, parameter: nn.Parameter) -> None:
        """Give `optimizer.state` an entry for each of the rule's names, keeping those that ddpx made."""
        state, before = optimizer.state[parameter], self._shown.get(parameter, {})
        shown: State = {}
        for name in self.rule.counters(group):
            if name != _SGD_COUNTER:
                is_ours = name in before and state.get(name) is before[name]
                shown[name] = before[name] if is_ours else Counter.of(name, self._backend, self.touched)
        starts = self.rule.buffers(group, self.partition.shape_of(parameter))
        for name in self._buffer_names(group):
            value = state.get(name)
            if value is not None:
                is_ours = value is before.get(name)
                shown[name] = before[name] if is_ours else self._adopted(value, parameter, name)
            elif name in starts:
                size, start = starts[name]
                made = torch.full(size, start, dtype=parameter.dtype, device=self._backend.host)
                shown[name] = self._as_entry(made, parameter)
        state.update(shown)
        self._shown[parameter] = shown

    def _buffer_names(self, group: Settings) -> list[str]:
        """A momentum is kept while it is turned off. The state's other entries are the user's alone."""
        settings = group | {"momentum": 1}
        return list(self.rule.buffers(settings, ()) | self.rule.buffers(settings, (1, 1)))

    def _adopted(self, value: Tensor, parameter: nn.Parameter, name: str) -> Tensor:
        if (
            isinstance(value, ShardedEntry)
            and value.parameter is parameter
            and value.partition is self.partition
        ):
            (shard,) = packs.on_host([value.shard], self._backend)  # As loading leaves it.
            return self._as_entry(shard, parameter)
        if self.rule.is_elementwise and value.shape != parameter.shape:
            raise DDPXError(
                f"The optimizer's {name} has the shape {tuple(value.shape)}, for a parameter of the shape "
                f"{tuple(parameter.shape)}."
            )
        if isinstance(value, Entry | PackedEntry):  # It belongs to another parameter or optimizer.
            value = value.cpu().clone()
        return self._as_entry(self.partition.state_to_keep(value), parameter)

    def _as_entry(self, shard: Tensor, parameter: nn.Parameter) -> Tensor:
        if not self.partition.is_sharded:
            return shard
        return ShardedEntry.of(shard, parameter, self.partition, self._backend)

    def _share_counters(self, parameter: nn.Parameter, counters: State) -> None:
        self._counters[parameter] = counters
        for entry in self._shown[parameter].values():
            if isinstance(entry, Counter):
                entry.shared = counters
        self.layout_version += 1

    def _unpack(self, those: list[Pack]) -> None:
        for pack in those:
            for member in pack.entries:
                del self.pack_of[member]

    def _upload(self, parameters: list[nn.Parameter], optimizer: Optimizer, group: Settings) -> None:
        small = self._small(group["params"])
        to_pack: dict[Any, dict[nn.Parameter, State]] = {}
        for parameter in parameters:
            buffers = self.buffers_of(parameter)
            if parameter in small and buffers:
                kind = parameter.dtype, *((name, each.dtype) for name, each in buffers.items())
                to_pack.setdefault(kind, {})[parameter] = buffers
            else:
                absent = {
                    name: each
                    for name, each in buffers.items()
                    if isinstance(each, PackedEntry) or not self._backend.holds(each)
                }
                uploaded = self._backend.upload(packs.on_host(list(absent.values()), self._backend))
                self._keep(optimizer, parameter, dict(zip(absent, uploaded, strict=True)))
        for states in itertools.chain.from_iterable(map(packs.divided, to_pack.values())):
            pack = Pack(states, self._backend)
            for parameter, entries in pack.entries.items():
                self.pack_of[parameter] = pack
                self._keep(optimizer, parameter, entries)

    def _keep(self, optimizer: Optimizer, parameter: nn.Parameter, buffers: State) -> None:
        shown = self._shown[parameter]
        for name, tensor in buffers.items():
            if isinstance(entry := shown[name], ShardedEntry):
                entry.shard = tensor
            else:
                shown[name] = optimizer.state[parameter][name] = tensor

    def _small(self, parameters: list[nn.Parameter]) -> set[nn.Parameter]:
        """The parameters whose state is to be packed."""
        small = {p for p in parameters if 0 < math.prod(self.partition.shape_of(p)) <= packs.LARGEST_MEMBER}
        is_worth_it = (
            self._backend.packs_optimizer_state
            and self.rule.is_elementwise
            and len(small) >= packs.FEWEST_MEMBERS
        )
        return small if is_worth_it else set()

    # Saving and loading

    def to_torch_layout(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A `state_dict` hook. Under ZeRO it gathers on the host, so every rank must call it."""
        saved["state"] = {number: dict(state) for number, state in saved["state"].items()}
        states = saved["state"].values()
        places = [
            (each, name) for each in states for name in each if isinstance(stored(each[name]), PackedEntry)
        ]
        packed = packs.on_host([stored(state[name]) for state, name in places], self._backend)
        on_host = {id(state[name]): value for (state, name), value in zip(places, packed, strict=True)}
        for group, numbered in _numbered(optimizer, saved):
            first = self.rule.counters(group)
            counts = self._counter_values(optimizer, list(numbered.values()), first)
            for (number, parameter), values in zip(numbered.items(), counts, strict=True):
                state, counters = saved["state"][number], dict(zip(first, values, strict=True))
                for name, value in state.items():
                    copy = (
                        scalar(counters[name])
                        if name in counters and value is not None
                        else on_host.get(id(value), value)
                    )
                    state[name] = self._to_save(copy, _finder(optimizer, parameter, name))
                if counters.get(_SGD_COUNTER) == 0:
                    state.pop("momentum_buffer", None)
                if not state:
                    del saved["state"][number]

    def _to_save(self, copy: Any, find: Callable[[], Any]) -> Any:
        """As in torch, a tensor of a `state_dict` stays one with the entry. `copy` is what was read of it."""
        whole, shard = (SavedEntry(find, self._backend, is_whole) for is_whole in (True, False))
        if isinstance(entry := find(), Counter | PackedEntry):
            return mirrored(copy, whole if isinstance(entry, Counter) else shard)
        if not isinstance(entry, ShardedEntry):
            return copy
        (copy,) = self._backend.read([stored(copy)])
        if storage_of(copy) is not storage_of(entry.shard):
            copy = mirrored(copy, shard)
        saved = entry.partition.state_to_save(copy, entry.parameter)
        return saved if isinstance(saved, WrapperTensor) else mirrored(saved, whole)

    def from_torch_layout(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A `load_state_dict` hook. It cuts the shards before torch copies the state to the device."""
        saved["state"] = tree_map_only(Mirror, Tensor.clone, dict(saved["state"]))
        for group, numbered in _numbered(optimizer, saved):
            names = self._buffer_names(group)
            for number in numbered:
                saved["state"][number] = {
                    name: self.partition.state_to_keep(value)
                    if name in names and value is not None
                    else value
                    for name, value in saved["state"][number].items()
                }

    def after_loading(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            names = self._buffer_names(group)
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                for name in (each for each in names if state.get(each) is not None):
                    state[name] = self._as_entry(state[name], parameter)
        self._shown.clear()
        self._counters.clear()
        self.pack_of.clear()
        self.touched.clear()
        self.layout_version += 1


def _finder(optimizer: Optimizer, parameter: nn.Parameter, name: str) -> Callable[[], Any]:
    """Returns the present entry for as long as the optimizer has it, and keeps neither alive."""
    owner, identity = weakref.ref(optimizer), id(optimizer.state[parameter].get(name))

    def find() -> Any:
        entry = getattr(owner(), "state", {}).get(parameter, {}).get(name)
        return entry if id(entry) == identity and isinstance(entry, WrapperTensor) else None

    return find


def _numbered(optimizer: Optimizer, saved: dict[str, Any]) -> list[tuple[Settings, dict[int, nn.Parameter]]]:
    """For each group, the parameters that have state in `saved`. torch reports groups that do not match."""
    pairs = zip(optimizer.param_groups, saved["param_groups"], strict=False)
    numbered = [(group, zip(its["params"], group["params"], strict=False)) for group, its in pairs]
    return [(group, {n: p for n, p in members if n in saved["state"]}) for group, members in numbered]
