"""Make every rank's copy of a model the same as rank 0's."""

import hashlib
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ddpx import trace
from ddpx.collectives.channel import describe, list_by_rank
from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.parallel.buckets import pack, plan_buckets

_BROADCAST_MB = 64


def ignored_names(module: nn.Module) -> set[str]:
    """The parameters and buffers that the model asks torch's DDP to leave to each rank."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def _shared(module: nn.Module, named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    ignored = ignored_names(module)
    return {name: tensor for name, tensor in named if name not in ignored}


def shared_buffers(module: nn.Module) -> list[torch.Tensor]:
    """The buffers that are copied from the first rank."""
    trace.guard("the tensors that DDP ignores", lambda: tuple(sorted(ignored_names(module))))
    # Following torch's nested generators would take a sixth of the time to observe a large model's step.
    with trace.unobserved():
        buffers, layers = _shared(module, module.named_buffers()), list(module.modules())

    def registries() -> tuple[Any, ...]:
        return (*map(operator.attrgetter("_modules"), layers), *map(operator.attrgetter("_buffers"), layers))

    trace.guard("the model's layers and buffers", registries)
    trace.uses(registries())
    return list(buffers.values())


def averaged_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Follows torch: a top-level parameter is spelt `.name`, and a tied one is ignored only by all names."""
    ignored = ignored_names(module)
    averaged = {
        parameter
        for prefix, layer in module.named_modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if f"{prefix}.{name}" not in ignored
    }
    return {name: parameter for name, parameter in module.named_parameters() if parameter in averaged}


def check_same_model(module: nn.Module, group: Group, settings: dict[str, Any]) -> None:
    """Raise on every rank unless all have the same tensors and `settings`, and so the same buckets."""
    lines = [f"{name}={value!r}" for name, value in settings.items()]
    everything = itertools.chain(module.named_parameters(), module.named_buffers())
    for name, tensor in (_shared(module, everything) | averaged_parameters(module)).items():
        if nn.parameter.is_lazy(tensor):
            raise DDPXError(
                f"{name} belongs to a lazy module. Run one forward pass to give it a shape first."
            )
        if hasattr(tensor, "_in_backward_optimizers"):
            raise DDPXError(
                f"{name} has an optimizer that steps in the backward pass, before ddpx has averaged its "
                "gradient. Use an ordinary optimizer."
            )
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        lines.append(f"{name}: {describe(tensor)}{', frozen' if is_frozen else ''}")
    label = "comparing the ranks' models"
    if len(set(group.gather_objects(hashlib.sha256(repr(lines).encode()).digest(), label))) == 1:
        return
    for line_by_rank in itertools.zip_longest(*group.gather_objects(lines, label), fillvalue="nothing more"):
        if len(set(line_by_rank)) > 1:
            raise DDPXError(
                "The ranks have different models, so all_reduce cannot pair them. The first difference:"
                + list_by_rank(group.ranks, line_by_rank)
            )


def broadcast(tensors: Sequence[torch.Tensor], group: Group) -> None:
    """Give `tensors` the first rank's bits."""
    if group.size == 1:
        return
    backend = group.backend
    on_host = backend.prefers_host
    # Through `.data`, since a buffer may be saved for a backward pass that is still to come.
    numbered = [(str(i), tensor.data) for i, tensor in enumerate(tensors) if tensor.numel()]
    by_number = dict(numbered)
    for bucket in plan_buckets(numbered, _BROADCAST_MB):
        targets = [by_number[number] for number in bucket.names]
        flat = group.broadcast(pack(backend.read(targets) if on_host else targets))
        if group.index != 0 or (backend.needs_static_program and not on_host):
            for target, value in zip(targets, backend.split(flat, [t.shape for t in targets]), strict=True):
                backend.write(target, value)


def copy_from_first_rank(module: nn.Module, group: Group, with_buffers: bool = True) -> None:
    parameters = _shared(module, module.named_parameters()).values()
    broadcast([*parameters, *(shared_buffers(module) if with_buffers else ())], group)
