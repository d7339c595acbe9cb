"""torch's functional collectives for XLA tensors, which DTensor is built on.

torch_xla's own versions ignore their group, and do nothing between CPU processes.
"""

import functools
import warnings
from typing import Any

import torch
from torch.distributed.distributed_c10d import _resolve_process_group

from ddpx.collectives import backend, job
from ddpx.collectives.group import Group

_XM_OPS = {"mul": "product", "and": "band", "or": "bor"}


def _group(name: str) -> Group:
    # `xm.all_reduce` comes this way too, with no name, and is lazy.
    return backend.group_of(_resolve_process_group(name)) if name else job.current().world.lazy()


def all_reduce(tensor: torch.Tensor, op: str, name: str) -> torch.Tensor:
    return _group(name).all_reduce(tensor, _XM_OPS.get(op, op))


def broadcast(tensor: torch.Tensor, source: int, name: str) -> torch.Tensor:
    return _group(name).broadcast(tensor, source)


def all_gather_into_tensor(tensor: torch.Tensor, size: int, name: str) -> torch.Tensor:
    return _group(name).all_gather(torch.atleast_1d(tensor)).flatten(0, 1)


def reduce_scatter_tensor(tensor: torch.Tensor, op: str, size: int, name: str) -> torch.Tensor:
    return _group(name).reduce_scatter(backend.blocks(tensor, size, "reduce_scatter_tensor"), op)


def all_to_all_single(tensor: torch.Tensor, received: list[int], sent: list[int], name: str) -> torch.Tensor:
    return backend.exchange_rows(_group(name), tensor, sent, received)


def shard_dim_alltoall(tensor: torch.Tensor, gather_dim: int, shard_dim: int, name: str) -> torch.Tensor:
    group = _group(name)
    return torch.cat(
        group.all_to_all(torch.stack(tensor.tensor_split(group.size, shard_dim))).unbind(), gather_dim
    )


def _coalesced(collective: Any) -> Any:
    return lambda tensors, *options: [collective(tensor, *options) for tensor in tensors]


@functools.cache
def install() -> list[torch.library.Library]:
    """Register the kernels. The cache keeps their libraries alive."""
    functional, dtensor = (torch.library.Library(name, "IMPL") for name in ("_c10d_functional", "_dtensor"))
    # Above functionalization, where the tensors are the ones that the rest of ddpx handles.
    key = "Functionalize"
    kernels: list[Any] = [
        all_reduce,
        broadcast,
        all_gather_into_tensor,
        reduce_scatter_tensor,
        all_to_all_single,
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every kernel that is overridden.
        for kernel in kernels:
            _register(functional, kernel.__name__, kernel, key)
        for kernel in kernels[0], *kernels[2:4]:
            _register(functional, f"{kernel.__name__}_coalesced", _coalesced(kernel), key)
        _register(functional, "wait_tensor", lambda tensor: tensor.clone(), key)
        _register(dtensor, "shard_dim_alltoall", shard_dim_alltoall, key)
    return [functional, dtensor]


def _register(library: torch.library.Library, name: str, kernel: Any, key: str) -> None:
    otherwise = torch.library.get_kernel(f"{library.ns}::{name}", key)

    def dispatch(keys: torch.DispatchKeySet, *args: Any) -> Any:
        return kernel(*args) if keys.has(torch.DispatchKey.XLA) else otherwise.call_boxed(keys, *args)

    library.impl(name, dispatch, key, with_keyset=True)
