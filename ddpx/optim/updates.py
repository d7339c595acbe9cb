"""Compute the update of any `torch.optim` optimizer by its rule, with no change to the user's code."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import SimpleNamespace as Numbers
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddpx import trace
from ddpx.backend import Backend
from ddpx.errors import DDPXError
from ddpx.optim.matrix_rules import MATRIX_RULES
from ddpx.optim.packs import Pack
from ddpx.optim.partition import ParameterPartition
from ddpx.optim.rules import ELEMENTWISE_RULES, Rule, Settings, State
from ddpx.optim.state import DeviceState

_updates: "weakref.WeakKeyDictionary[Optimizer, Update]" = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    trace.guard("the optimizer's groups", lambda: tuple(group["params"] for group in optimizer.param_groups))
    for group in optimizer.param_groups:
        trace.uses(group["params"])
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _rule_for(optimizer: Optimizer) -> Rule | None:
    """None for an optimizer with a `step` of its own, which runs as written."""
    if optimizer.defaults.get("differentiable") or any(p.is_complex() for p in parameters_of(optimizer)):
        return None
    step = inspect.unwrap(type(optimizer).step)
    rules = (ELEMENTWISE_RULES | MATRIX_RULES).items()
    return next((rule for kind, rule in rules if inspect.unwrap(kind.step) is step), None)


class Update:
    """What `optimizer.step()` does on the device. It holds no reference to its optimizer."""

    def __init__(self, optimizer: Optimizer, rule: Rule, backend: Backend) -> None:
        self.rule, self.state, self._backend = rule, DeviceState(rule, backend), backend
        self.skips: State = {}
        self._is_finite: torch.Tensor | None = None
        self._hidden_groups: list[Settings] | None = None
        self.state.drop_untouched(optimizer)
        self._hooks = [
            optimizer.register_step_post_hook(self._show_groups),
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_state_dict_post_hook(self.state.to_torch_layout, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self.state.from_torch_layout),
            optimizer.register_load_state_dict_post_hook(self.state.after_loading, prepend=True),
        ]
        optimizer._optimizer_step_post_hooks.move_to_end(self._hooks[0].id, last=False)  # type: ignore[attr-defined]

    def skip_nonfinite_steps(self, already_skipped: int = 0) -> None:
        self.skips = {"count": self._backend.upload([torch.tensor(already_skipped, device="cpu")])[0]}

    def release(self, optimizer: Optimizer) -> None:
        """Leave an ordinary optimizer, with its whole state on the CPU. Every rank must call this."""
        saved, parameters = optimizer.state_dict(), parameters_of(optimizer)
        for hook in self._hooks:
            hook.remove()
        del _updates[optimizer]
        optimizer.state.clear()
        for number, state in saved["state"].items():
            on_device = {name: value for name, value in state.items() if not getattr(value, "is_cpu", True)}
            values = self._backend.read(list(on_device.values()))
            optimizer.state[parameters[number]] = state | dict(zip(on_device, values, strict=True))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if any(each.device.type != self._backend.device.type for each in parameters_of(optimizer)):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        return args[:1], kwargs | {"closure": functools.partial(self._in_place_of_step, optimizer, closure)}

    def _in_place_of_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        """Runs as the closure of torch's `step`, which then finds no groups to update."""
        loss = closure() if closure else None
        trace.state(vars(optimizer), "param_groups")
        with (
            torch.no_grad(),
            torch.autocast(self._backend.device.type, enabled=False),
            self._backend.constants(),
        ):
            self._apply(optimizer)
        self._hidden_groups, optimizer.param_groups = optimizer.param_groups, []
        return loss

    def _show_groups(self, optimizer: Optimizer, *_: Any) -> None:
        if self._hidden_groups is not None:
            optimizer.param_groups, self._hidden_groups = self._hidden_groups, None

    def check_gradients(self, optimizer: Optimizer) -> None:
        """Decide whether to skip this step. Call before clipping, which can hide an infinity."""
        if not self.skips or self._is_finite is not None:
            return
        if stepping := [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]:
            self._is_finite = self.state.partition.are_gradients_finite(stepping)

    def skip_next_unless(self, is_finite: torch.Tensor) -> None:
        self._is_finite = is_finite

    def _apply(self, optimizer: Optimizer) -> None:
        partition, parameters = self.state.partition, parameters_of(optimizer)
        partition.adopt(parameters)
        self.state.settle()
        self.check_gradients(optimizer)
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32

        def all_numbers() -> torch.Tensor:
            values = [
                value for group in optimizer.param_groups for value in self.rule.numbers(group).values()
            ]
            return torch.tensor(values, dtype=dtype, device="cpu")

        numbers = iter(trace.feed(all_numbers, self._backend.upload, optimizer.param_groups).unbind())
        updated: dict[nn.Parameter, torch.Tensor] = {}
        stepping: dict[nn.Parameter, tuple[Numbers, Settings]] = {}
        for group in optimizer.param_groups:
            of_group = Numbers(**{name: next(numbers) for name in self.rule.numbers(group)})
            with_gradients = [parameter for parameter in group["params"] if parameter.grad is not None]
            for counters, members in self.state.cohorts(optimizer, group, with_gradients):
                h = copy.copy(of_group)
                advanced = {name: counter.to(dtype, copy=True) for name, counter in counters.items()}
                self.rule.advance(h, advanced)
                self._store(counters, advanced)
                stepping |= dict.fromkeys(members, (h, group))
                for parameter in (each for each in members if each not in self.state.pack_of):
                    buffers = self.state.buffers_of(parameter)
                    old, gradient = partition.shard_of(parameter), partition.gradient_of(parameter)
                    updated[parameter], state = self._updated(h, group, old, gradient, buffers)
                    self._store(buffers, state)
        for pack in self.state.packs(stepping):
            updated |= self._update_pack(pack, stepping)
        for parameter, value in partition.finish_update(updated).items():
            self._backend.write(parameter, value)
        if self._is_finite is not None and self.skips:
            trace.state(self.skips, "count")
            self.skips["count"].add_((~self._is_finite).long())
        self._is_finite = None
        trace.guard("the optimizer's groups or state", lambda: self._layout(optimizer))

    def _updated(
        self, h: Numbers, group: Settings, old: torch.Tensor, gradient: torch.Tensor, buffers: State
    ) -> tuple[torch.Tensor, State]:
        working = torch.promote_types(old.dtype, torch.float32)
        state = {name: buffer.to(working) for name, buffer in buffers.items()}
        h.stored_dtype = old.dtype
        new = self.rule.update(h, group, old.to(working), gradient.to(working), state)
        return self._unless_skipped(old, new), state

    def _update_pack(
        self, pack: Pack, stepping: dict[nn.Parameter, tuple[Numbers, Settings]]
    ) -> dict[nn.Parameter, torch.Tensor]:
        partition, pieces = self.state.partition, []
        updated: dict[nn.Parameter, torch.Tensor] = {}
        for members, state in pack.runs(lambda member: id(stepping.get(member))):
            if members[0] in stepping:
                old, gradient = (
                    torch.cat([torch.view_copy(of(member), [-1]) for member in members])
                    for of in (partition.shard_of, partition.gradient_of)
                )
                new, state = self._updated(*stepping[members[0]], old, gradient, state)
                parts = self._backend.split(new, [pack.shapes[member] for member in members])
                updated |= dict(zip(members, parts, strict=True))
            pieces.append(state)
        self._store(pack.buffers, {name: torch.cat([each[name] for each in pieces]) for name in pack.buffers})
        return updated

    def _store(self, old: State, new: State) -> None:
        for name, tensor in old.items():
            self._backend.write(tensor, self._unless_skipped(tensor, new[name]))

    def _unless_skipped(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        new = new.to(old.dtype)
        return new if self._is_finite is None else torch.where(self._is_finite, new, old)

    def _layout(self, optimizer: Optimizer) -> Any:
        """All that shapes the update's graph, as opposed to the numbers that flow through it."""
        switches = [
            (
                bool(group.get("momentum")),
                group.get("ns_steps"),
                *(value for value in group.values() if isinstance(value, bool | str)),
            )
            for group in optimizer.param_groups
        ]
        states = optimizer.state.values()
        edits = hash(tuple(map(id, states))), sum(map(len, states)), bool(self.state.touched)
        return *switches, *edits, self.state.layout_version


def update_of(optimizer: Optimizer) -> Update | None:
    """None while the optimizer's own `step` does the work."""
    return _updates.get(optimizer)


def partition_of(optimizer: Optimizer) -> ParameterPartition:
    return update.state.partition if (update := update_of(optimizer)) else ParameterPartition()


def by_rule(optimizer: Optimizer, backend: Backend) -> Update | None:
    """Put a rule in the place of the optimizer's own `step`, if it has one."""
    if optimizer not in _updates and (rule := _rule_for(optimizer)) is not None:
        _updates[optimizer] = Update(optimizer, rule, backend)
    return _updates.get(optimizer)


def restrict(optimizer: Optimizer, partition: ParameterPartition, backend: Backend) -> None:
    """Have the optimizer keep state for this share of its parameters alone, and update only that."""
    update = by_rule(optimizer, backend)
    if update is None or not update.rule.is_elementwise:
        known = ", ".join([*(kind.__name__ for kind in ELEMENTWISE_RULES), "AdamW"])
        raise DDPXError(
            f"{partition.name} cannot shard {type(optimizer).__name__}, which is not known to update each "
            f"element by itself. Turn {partition.name} off, or use one of {known}."
        )
    if update.state.partition is not partition:
        saved = optimizer.state_dict() if optimizer.state else None
        partition.adopt(parameters_of(optimizer))
        update.state.partition, update.state.is_sharded = partition, True
        if saved:
            optimizer.load_state_dict(saved)


def clip(optimizer: Optimizer, limit: float, by_norm: bool) -> None:
    if (update := update_of(optimizer)) is not None:
        update.check_gradients(optimizer)
    parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
    if parameters:
        partition_of(optimizer).clip(parameters, limit, by_norm)


def gradient_norm(optimizer: Optimizer) -> torch.Tensor | None:
    """Over all ranks' parts. None if there is no gradient."""
    parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
    return partition_of(optimizer).gradient_norm(parameters) if parameters else None
