"""What a module has accumulated, outside its `state_dict`, when a checkpoint is made in mid-epoch."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from ddpx.backend import Backend
from ddpx.collectives.group import Group
from ddpx.nested import map_tensors
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.wrapper_tensor import WrapperTensor

# The limit for all ranks' gradients together. Past this, a checkpoint holds their mean.
MOST_GRADIENT_BYTES = 2**30
Gradients = dict[str, Tensor]


def _copy_on_host(tensor: Tensor, backend: Backend) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return ShardedTensor.of(_copy_on_host(tensor.local_shard(), backend), tensor.shape, tensor.spec)
    return tensor.detach().clone() if tensor.is_cpu else backend.read([tensor])[0]


def gradients(module: nn.Module, group: Group) -> tuple[Gradients, Gradients]:
    """This rank's own gradients, and those that are a mean over the ranks. Every rank calls this."""
    own, shared = {}, {}
    for name, parameter in module.named_parameters():
        if isinstance(gradient := parameter.grad, ShardedTensor):
            shared[name] = _copy_on_host(gradient, group.backend)
        elif gradient is not None and not isinstance(gradient, WrapperTensor):
            own[name] = _copy_on_host(gradient, group.backend)
    sizes = {name: each.numel() * each.element_size() for name, each in own.items()}
    of_ranks = group.gather_objects(sizes, "saving a checkpoint")
    if sum(sum(each.values()) for each in of_ranks) <= MOST_GRADIENT_BYTES:
        return own, shared
    for name, parameter in module.named_parameters():
        if any(name in each for each in of_ranks):
            term = own.pop(name, None)
            term = torch.zeros_like(parameter, device="cpu") if term is None else term.to_dense()
            shared[name] = group.all_reduce(term / group.size)
    return own, shared


def mean_of(of_ranks: list[Gradients]) -> Gradients:
    total: Gradients = {}
    for own in of_ranks:
        for name, gradient in own.items():
            total[name] = total[name] + gradient if name in total else gradient
    return {name: gradient / len(of_ranks) for name, gradient in total.items()}


def restore_gradients(module: nn.Module, saved: Gradients, backend: Backend) -> None:
    for name, parameter in module.named_parameters():
        if (gradient := saved.get(name)) is None:
            continue
        if isinstance(parameter, ShardedTensor):
            part = (
                gradient.local_shard()
                if isinstance(gradient, ShardedTensor)
                else parameter.spec.own_shard(gradient)
            )
            (part,) = backend.upload([part.to(parameter.dtype, copy=True)])
            parameter.grad = ShardedTensor.of(part, parameter.shape, parameter.spec)
        else:
            (parameter.grad,) = backend.upload([gradient.to(parameter.dtype, copy=True)])


def _metrics(module: nn.Module) -> dict[str, Metric]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}


def update_counts(module: nn.Module) -> dict[str, int]:
    return {name: metric.update_count for name, metric in _metrics(module).items()}


def metric_states(module: nn.Module, backend: Backend, but: Collection[str]) -> dict[str, Any]:
    """The states of the module's torchmetrics metrics that have been updated since their last reset."""
    return {
        name: {
            "updates": metric.update_count,
            "state": map_tensors(metric.metric_state, lambda tensor: _copy_on_host(tensor, backend)),
        }
        for name, metric in _metrics(module).items()
        if metric.update_count and name not in but
    }


def restore_metrics(module: nn.Module, saved: dict[str, Any]) -> None:
    for name, metric in _metrics(module).items():
        state, fresh = saved.get(name, {}).get("state"), metric.metric_state
        if state is None or state.keys() != fresh.keys():
            continue
        # A scalar may have grown by broadcasting. Any other new shape means that the metric has changed.
        shaped = [key for key, value in fresh.items() if isinstance(value, Tensor) and value.dim()]
        if all(getattr(state[key], "shape", None) == fresh[key].shape for key in shaped):  # type: ignore[union-attr]
            device = metric.device
            for key, value in map_tensors(state, lambda tensor, to=device: tensor.to(to, copy=True)).items():  # type: ignore[misc]
                setattr(metric, key, value)
            metric._update_count = saved[name]["updates"]
