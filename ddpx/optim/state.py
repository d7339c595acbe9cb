"""An optimizer's state on the device, and its way to and from torch's own layout.

Three things differ on the device. Parameters that always step together share one tensor for each
counter, so that bias corrections are traced once for all of them. The rest is this rank's share, and
that of small parameters is packed.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddpx import trace
from ddpx.backend import Backend
from ddpx.optim import packs
from ddpx.optim.packs import Pack, Part
from ddpx.optim.rules import Rule, Settings, State
from ddpx.optim.share import Share

_SGD_COUNTER = "momentum_steps"
Cohort = tuple[State, list[nn.Parameter]]


class DeviceState:
    def __init__(self, rule: Rule, backend: Backend) -> None:
        self.rule, self._backend = rule, backend
        self.share = Share()
        # Changes whenever a recorded step may no longer know where the state is.
        self.layout_version = 0
        self.pack_of: dict[nn.Parameter, Pack] = {}
        self._placed: dict[nn.Parameter, State] = {}
        self._counters: dict[nn.Parameter, State] = {}

    def cohorts(self, optimizer: Optimizer, group: Settings, stepping: list[nn.Parameter]) -> list[Cohort]:
        """Put the state of `stepping` on the device, and group them by the counters that they share."""
        self._place(optimizer, group, stepping)
        members: dict[int, list[nn.Parameter]] = {}
        for parameter in stepping:
            members.setdefault(id(self._counters[parameter]), []).append(parameter)
        is_stepping = set(stepping)
        resting = [
            p for p in group["params"] if p not in is_stepping and id(self._counters.get(p)) in members
        ]
        copies: dict[int, State] = {}
        for parameter in resting:
            counters = self._counters[parameter]
            if id(counters) not in copies:
                copies[id(counters)] = {name: value + 0 for name, value in counters.items()}
            self._share(optimizer, parameter, copies[id(counters)])
        return [(self._counters[parameters[0]], parameters) for parameters in members.values()]

    def drop_untouched(self, optimizer: Optimizer) -> None:
        """Adagrad makes its state at once, in graphs of its own and whole. It is made again when needed."""
        for parameter, state in list(optimizer.state.items()):
            if "step" in state and state["step"].is_cpu and state["step"] == 0:
                del optimizer.state[parameter]

    def _place(self, optimizer: Optimizer, group: Settings, stepping: list[nn.Parameter]) -> None:
        # Uploaded, not traced, so that the first step is the same graph as the second.
        first_counters = self.rule.counters(group)
        shared: dict[tuple[float, ...], State] = {}
        self._unpack_what_was_replaced(optimizer, group, stepping)
        small = self._small(group["params"])
        to_pack: dict[Any, dict[nn.Parameter, State]] = {}
        for parameter in (each for each in stepping if each not in self.pack_of):
            state = optimizer.state[parameter]
            shape = self.share.shape_of(parameter)
            if not state.keys() >= first_counters.keys() or self._placed.get(parameter) is not state:
                self._placed[parameter] = state
                values = self._counter_values(state, first_counters)
                if values not in shared:
                    uploaded = self._backend.upload([torch.tensor(value, device="cpu") for value in values])
                    shared[values] = dict(zip(first_counters, uploaded, strict=True))
                self._adopt_buffers(parameter, state, first_counters)
                self._share(optimizer, parameter, shared[values])
            for name, (size, value) in self.rule.buffers(group, shape).items():
                if name not in state:
                    state[name] = torch.full(size, value, dtype=parameter.dtype, device=self._backend.host)
            buffers = {name: state[name] for name in sorted(state.keys() - first_counters.keys())}
            if parameter in small and buffers and all(each.shape == shape for each in buffers.values()):
                kind = parameter.dtype, *((name, each.dtype) for name, each in buffers.items())
                to_pack.setdefault(kind, {})[parameter] = buffers
            else:
                absent = {name: each for name, each in buffers.items() if not self._backend.holds(each)}
                state.update(zip(absent, self._backend.upload(list(absent.values())), strict=True))
        for states in itertools.chain.from_iterable(map(packs.divided, to_pack.values())):
            self._bring_to_host(states.values(), torch.Tensor)
            pack = Pack(states, self._backend)
            for parameter, parts in pack.parts.items():
                self.pack_of[parameter] = pack
                optimizer.state[parameter].update(parts)
            self.layout_version += 1
        for state in [optimizer.state[p] for p in stepping] + [each.buffers for each in self.packs(stepping)]:
            for name in state:
                trace.state(state, name)

    def packs(self, parameters: Iterable[nn.Parameter]) -> list[Pack]:
        return list(dict.fromkeys(filter(None, map(self.pack_of.get, parameters))))

    def _small(self, parameters: list[nn.Parameter]) -> set[nn.Parameter]:
        """Those whose state is to be packed."""
        small = {p for p in parameters if 0 < math.prod(self.share.shape_of(p)) <= packs.LARGEST_MEMBER}
        is_worth_it = (
            self._backend.compiles and self.rule.is_elementwise and len(small) >= packs.FEWEST_MEMBERS
        )
        return small if is_worth_it else set()

    def _unpack_what_was_replaced(
        self, optimizer: Optimizer, group: Settings, stepping: list[nn.Parameter]
    ) -> None:
        """Packed anew, the same members give the same graph."""
        counters, needed = self.rule.counters(group).keys(), self.rule.buffers(group, ()).keys()

        def is_intact(parameter: nn.Parameter) -> bool:
            state, parts = optimizer.state[parameter], self.pack_of[parameter].parts[parameter]
            return (
                self._placed[parameter] is state
                and state.keys() == parts.keys() | counters >= needed
                and all(state[name] is part for name, part in parts.items())
            )

        for pack in self.packs(p for p in stepping if p in self.pack_of and not is_intact(p)):
            self._bring_to_host([optimizer.state.get(member, {}) for member in pack.parts], Part)
            for member in pack.parts:
                del self.pack_of[member]

    def _bring_to_host(self, states: Iterable[State], kind: type) -> None:
        places = [(state, name) for state in states for name in state if isinstance(state[name], kind)]
        values = packs.on_host([state[name] for state, name in places], self._backend)
        for (state, name), value in zip(places, values, strict=True):
            state[name] = value

    @staticmethod
    def _counter_values(state: dict[str, Any], first: dict[str, float]) -> tuple[float, ...]:
        if _SGD_COUNTER in first and _SGD_COUNTER not in state:
            return (float(state.get("momentum_buffer") is not None),)
        return tuple(float(state.get(name, value)) for name, value in first.items())

    def _adopt_buffers(
        self, parameter: nn.Parameter, state: dict[str, Any], counters: dict[str, float]
    ) -> None:
        for name, value in list(state.items()):
            if value is None:
                del state[name]
            elif name not in counters and value.shape != self.share.shape_of(parameter):
                state[name] = self.share.state_to_keep(value)

    def _share(self, optimizer: Optimizer, parameter: nn.Parameter, counters: State) -> None:
        self._counters[parameter] = counters
        optimizer.state[parameter].update(counters)
        self.layout_version += 1

    def to_torch_layout(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A `state_dict` hook. Under ZeRO it gathers on the host, so every rank must call it."""
        read: dict[int, torch.Tensor] = {}
        saved["state"] = {number: dict(state) for number, state in saved["state"].items()}
        self._bring_to_host(saved["state"].values(), Part)
        for group, number, parameter in _numbered(optimizer, saved):
            state = saved["state"][number]
            counters = self.rule.counters(group)
            for name, value in state.items():
                if name in counters and isinstance(value, torch.Tensor):
                    if id(value) not in read:
                        (read[id(value)],) = self._backend.read([value])
                    state[name] = read[id(value)].clone()
                elif isinstance(value, torch.Tensor):
                    state[name] = self.share.state_to_save(value, parameter)
            if state.pop(_SGD_COUNTER, 1) == 0 or not state:
                del saved["state"][number]

    def from_torch_layout(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A `load_state_dict` hook. It cuts the shards before torch copies the state to the device."""
        saved["state"] = dict(saved["state"])
        for group, number, _ in _numbered(optimizer, saved):
            counters = self.rule.counters(group)
            saved["state"][number] = {
                name: value if name in counters or value is None else self.share.state_to_keep(value)
                for name, value in saved["state"][number].items()
            }


def _numbered(optimizer: Optimizer, saved: dict[str, Any]) -> list[tuple[Settings, int, nn.Parameter]]:
    """The parameters that have state in `saved`. torch itself reports groups that do not match."""
    return [
        (group, number, parameter)
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False)
        for number, parameter in zip(saved_group["params"], group["params"], strict=False)
        if number in saved["state"]
    ]
