"""The values that this rank holds of a tensor, on whichever device and whether or not it is sharded."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from ddpx.collectives import job
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.weights import adapters


def held(tensor: Tensor) -> Tensor:
    """On the host. It is no copy if it was there already."""
    if isinstance(tensor, ShardedTensor):
        return tensor.spec.backend.read([tensor.local_shard()])[0]
    joined = job.current_or_none()
    return joined.world.backend.read([tensor])[0] if joined else tensor.detach().cpu()


def digest(tensor: Tensor) -> str:
    """The SHA-256 of the bytes of a tensor on the host."""
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()


def digests(state: dict[str, Any]) -> dict[str, str]:
    """Of what this rank holds of a state dict."""
    return {name: digest(held(each)) for name, each in state.items() if isinstance(each, Tensor)}


def copied_state(module: nn.Module, is_first_rank: bool) -> dict[str, Tensor]:
    """A state dict on the host, for a checkpoint. Only the first rank saves what is not sharded."""
    with adapters.unmerged(module):
        state = module.state_dict(keep_vars=True)
        kind = Tensor if is_first_rank else ShardedTensor
        state.update(copies({name: each for name, each in state.items() if isinstance(each, kind)}))
    return state


def copies(tensors: dict[str, Any]) -> dict[str, Tensor]:
    """On the host. Tied weights stay one tensor."""
    distinct = {id(each): each for each in tensors.values()}
    copied = {key: _copy(each) for key, each in distinct.items()}
    return {name: copied[id(each)] for name, each in tensors.items()}


def _copy(tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor) and not tensor.is_entire:
        return tensor.on_host()
    values = held(tensor).clone() if tensor.is_cpu else held(tensor)
    if isinstance(tensor, ShardedTensor):
        return ShardedTensor.of(values, tensor.shape, tensor.spec)
    return values
