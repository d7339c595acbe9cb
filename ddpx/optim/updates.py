"""Compute the update of any `torch.optim` optimizer by its rule, with no change to the user's code.

After `by_rule(optimizer)`, `optimizer.step()` leads to `Update.step`.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from types import SimpleNamespace as Scalars
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddpx import trace
from ddpx.backend import Backend
from ddpx.errors import DDPXError
from ddpx.optim import fused, step_override
from ddpx.optim.matrix_rules import MATRIX_RULES
from ddpx.optim.packs import Pack
from ddpx.optim.partition import ParameterPartition
from ddpx.optim.rules import ELEMENTWISE_RULES, Rule, Settings, State
from ddpx.optim.state import DeviceState

TorchsStep = Callable[..., Any]
_updates: "weakref.WeakKeyDictionary[Optimizer, Update]" = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    trace.guard("the optimizer's groups", lambda: tuple(group["params"] for group in optimizer.param_groups))
    for group in optimizer.param_groups:
        trace.uses(group["params"])
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def with_gradients(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]


def _rule_for(optimizer: Optimizer) -> Rule | None:
    """Returns None for an optimizer with a `step` of its own, which runs as written."""
    if optimizer.defaults.get("differentiable") or any(p.is_complex() for p in parameters_of(optimizer)):
        return None
    step = inspect.unwrap(type(optimizer).step)
    rules = (ELEMENTWISE_RULES | MATRIX_RULES).items()
    return next((rule for kind, rule in rules if inspect.unwrap(kind.step) is step), None)


def _step(torchs_step: TorchsStep, optimizer: Optimizer, closure: Any = None) -> Any:
    """The body of `step` for every optimizer of a class, of which some may have no `Update`."""
    trace.guard("whether ddpx updates the optimizer", lambda: update_of(optimizer))
    update = update_of(optimizer)
    if update is None or not update.is_on_device(optimizer):
        return trace.call(torchs_step, optimizer, closure)
    return update.step(optimizer, closure, torchs_step)


def _with_these_gradients(
    torchs_step: TorchsStep, optimizer: Optimizer, parameters: list[Any], gradients: list[Any]
) -> None:
    """A replay puts its gradients into the parameters only when it has ended."""
    before = [each.grad for each in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    try:
        torchs_step(optimizer)
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient


def _by_torchs_step(optimizer: Optimizer, torchs_step: TorchsStep) -> None:
    """As a host call, it may read its step count and branch on its hyperparameters."""
    parameters = parameters_of(optimizer)
    gradients = [each.grad for each in parameters]
    trace.host_call(
        _with_these_gradients,
        *(torchs_step, optimizer, parameters, gradients),
        writes=parameters,
        reads=[*optimizer.param_groups, optimizer.state, *optimizer.state.values()],
    )


class Update:
    """One optimizer's update by its rule. It holds no reference to the optimizer, which can thus be freed."""

    def __init__(self, optimizer: Optimizer, rule: Rule, backend: Backend) -> None:
        self.rule, self.state, self._backend = rule, DeviceState(rule, backend), backend
        self.skips: State = {}
        self._is_finite: torch.Tensor | None = None
        if not backend.fuses_updates:  # Otherwise torch's own step may still do the work.
            self.state.drop_untouched(optimizer)
        self._hooks = [
            optimizer.register_state_dict_post_hook(self.state.to_torch_layout, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self.state.from_torch_layout),
            optimizer.register_load_state_dict_post_hook(self.state.after_loading, prepend=True),
        ]

    def skip_nonfinite_steps(self, already_skipped: int = 0) -> None:
        self.skips = {"count": self._backend.upload([torch.tensor(already_skipped, device="cpu")])[0]}

    def release(self, optimizer: Optimizer) -> None:
        """Leave an ordinary optimizer, with its whole state on the CPU. Every rank must call this."""
        saved, parameters = optimizer.state_dict(), parameters_of(optimizer)
        for hook in self._hooks:
            hook.remove()
        del _updates[optimizer]
        if not _updates:
            step_override.overriding.undo()
        optimizer.state.clear()
        for number, state in saved["state"].items():
            on_device = {name: value for name, value in state.items() if not getattr(value, "is_cpu", True)}
            values = self._backend.read(list(on_device.values()))
            optimizer.state[parameters[number]] = state | dict(zip(on_device, values, strict=True))

    def is_on_device(self, optimizer: Optimizer) -> bool:
        return all(each.device.type == self._backend.device.type for each in parameters_of(optimizer))

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, torchs_step: TorchsStep) -> Any:
        """Under a Trainer, `closure` runs the forward and backward passes, and clips."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with (
            torch.no_grad(),
            torch.autocast(self._backend.device.type, enabled=False),
            self._backend.constants(),
        ):
            self._apply(optimizer, torchs_step)
        return loss

    def check_gradients(self, optimizer: Optimizer) -> None:
        """Decide whether to skip this step. Call before clipping, which can hide an infinity."""
        if self.skips and self._is_finite is None and (stepping := with_gradients(optimizer)):
            self._is_finite = self.state.partition.are_gradients_finite(stepping)

    def skip_next_unless(self, is_finite: torch.Tensor) -> None:
        self._is_finite = is_finite

    def _apply(self, optimizer: Optimizer, torchs_step: TorchsStep) -> None:
        partition, parameters = self.state.partition, parameters_of(optimizer)
        partition.adopt(parameters)
        self.state.settle()
        self._heed_grad_scaler(optimizer)
        self.check_gradients(optimizer)
        kernel = fused.kernel_for(self.rule, optimizer, parameters) if self._backend.fuses_updates else None
        if kernel is not None:
            updated = self._by_kernel(optimizer, kernel)
        elif self._backend.fuses_updates and not partition.is_sharded and self._is_finite is None:
            _by_torchs_step(optimizer, torchs_step)
            return
        else:
            updated = self._by_rule(optimizer, parameters)
        for parameter, value in partition.finish_update(updated).items():
            if value is not parameter:
                self._backend.write(parameter, value)
        if self._is_finite is not None and self.skips:
            trace.state(self.skips, "count")
            self.skips["count"].add_((~self._is_finite).long())
        self._is_finite = None
        trace.guard("the optimizer's groups or state", lambda: self._graph_key(optimizer))

    def _heed_grad_scaler(self, optimizer: Optimizer) -> None:
        """torch's `GradScaler` leaves unscaling and skipping to an optimizer that has `fused=True`."""
        if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
            self._is_finite = found_inf.reshape(()) == 0
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                self.state.partition.multiply_gradients(with_gradients(optimizer), scale.reciprocal())

    def _by_kernel(self, optimizer: Optimizer, kernel: fused.Kernel) -> dict[nn.Parameter, torch.Tensor]:
        partition, updated = self.state.partition, {}
        skip = None if self._is_finite is None else (~self._is_finite).float()
        for index, group in enumerate(optimizer.param_groups):
            in_group = [parameter for parameter in group["params"] if parameter.grad is not None]
            for counters, members in self.state.cohorts(optimizer, group, in_group):
                by_dtype: dict[torch.dtype, list[list[torch.Tensor]]] = {}
                names = self.rule.zeros(group)
                for parameter in members:
                    buffers = self.state.buffers_of(parameter)
                    weight, gradient = fused.operands(
                        partition.shard_of(parameter), partition.gradient_of(parameter), buffers
                    )
                    by_dtype.setdefault(weight.dtype, []).append([weight, gradient, *map(buffers.get, names)])  # type: ignore[list-item]
                    updated[parameter] = weight
                (counter,) = counters.values()
                columns = [list(map(list, zip(*rows, strict=True))) for rows in by_dtype.values()]
                written = [
                    each for of_dtype in columns for i, c in enumerate(of_dtype) if i != 1 for each in c
                ]
                trace.host_call(
                    kernel,
                    *(optimizer, index, columns, counter, skip),
                    writes=[counter, *written],
                    reads=optimizer.param_groups,
                )
                torch._C._increment_version(written)
        return updated

    def _by_rule(
        self, optimizer: Optimizer, parameters: list[nn.Parameter]
    ) -> dict[nn.Parameter, torch.Tensor]:
        partition = self.state.partition
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32

        def hyperparameters() -> torch.Tensor:
            values = [
                value
                for group in optimizer.param_groups
                for value in self.rule.hyperparameters(group).values()
            ]
            return torch.tensor(values, dtype=dtype, device="cpu")

        scalars = iter(trace.feed(hyperparameters, self._backend.upload, optimizer.param_groups).unbind())
        updated: dict[nn.Parameter, torch.Tensor] = {}
        stepping: dict[nn.Parameter, tuple[Scalars, Settings]] = {}
        for group in optimizer.param_groups:
            of_group = Scalars(**{name: next(scalars) for name in self.rule.hyperparameters(group)})
            in_group = [parameter for parameter in group["params"] if parameter.grad is not None]
            for counters, members in self.state.cohorts(optimizer, group, in_group):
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
        return updated

    def _updated(
        self, h: Scalars, group: Settings, old: torch.Tensor, gradient: torch.Tensor, buffers: State
    ) -> tuple[torch.Tensor, State]:
        working = torch.promote_types(old.dtype, torch.float32)
        state = {name: buffer.to(working) for name, buffer in buffers.items()}
        h.stored_dtype = old.dtype
        new = self.rule.update(h, group, old.to(working), gradient.to(working), state)
        return self._unless_skipped(old, new), state

    def _update_pack(
        self, pack: Pack, stepping: dict[nn.Parameter, tuple[Scalars, Settings]]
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

    def _graph_key(self, optimizer: Optimizer) -> Any:
        """Everything that shapes the update's graph, as opposed to the numbers that flow through it."""
        switches = [
            (
                bool(group.get("momentum")),
                bool(group.get("dampening")),
                group.get("ns_steps"),
                *(value for value in group.values() if isinstance(value, bool | str)),
            )
            for group in optimizer.param_groups
        ]
        states = optimizer.state.values()
        edits = hash(tuple(map(id, states))), sum(map(len, states)), bool(self.state.touched)
        return *switches, *edits, self.state.layout_version


def update_of(optimizer: Optimizer) -> Update | None:
    """Returns None while the optimizer's own `step` does the work."""
    return _updates.get(optimizer)


def partition_of(optimizer: Optimizer) -> ParameterPartition:
    return update.state.partition if (update := update_of(optimizer)) else ParameterPartition()


def by_rule(optimizer: Optimizer, backend: Backend) -> Update | None:
    """Put a rule in the place of the optimizer's own `step`, if it has one."""
    if optimizer not in _updates and (rule := _rule_for(optimizer)) is not None:
        step_override.override_step(type(optimizer), _step)
        _updates[optimizer] = Update(optimizer, rule, backend)
    return _updates.get(optimizer)


def use_partition(optimizer: Optimizer, partition: ParameterPartition, backend: Backend) -> None:
    """Have the optimizer keep state for this rank's part of each parameter, and update only that part."""
    if not partition.is_sharded:  # torch's own update will do, unless a rule is in place already.
        if (update := update_of(optimizer)) is not None:
            update.state.partition = partition
        return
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
        update.state.partition = partition
        if saved:
            optimizer.load_state_dict(saved)


def clip(optimizer: Optimizer, limit: float, by_norm: bool) -> None:
    if (update := update_of(optimizer)) is not None:
        update.check_gradients(optimizer)
    if parameters := with_gradients(optimizer):
        partition_of(optimizer).clip(parameters, limit, by_norm)


def gradient_norm(optimizer: Optimizer) -> torch.Tensor | None:
    """The norm over all ranks' shards, or None if there is no gradient."""
    parameters = with_gradients(optimizer)
    return partition_of(optimizer).gradient_norm(parameters) if parameters else None
