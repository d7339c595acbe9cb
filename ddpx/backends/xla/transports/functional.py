"""torch's functional collectives for XLA tensors, which DTensor is built on."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.distributed import _functional_collectives
from torch.distributed.distributed_c10d import _resolve_process_group

from ddpx.backends.xla.runtime import lazy
from ddpx.collectives import job, process_group
from ddpx.collectives.group import Group
from ddpx.patches import Changes, Span, patch

T = TypeVar("T")
_XM_OPS = {"mul": "product", "and": "band", "or": "bor"}


def _group(name: str) -> Group:
    # `xm.all_reduce` comes this way too, with no name, and is lazy.
    return process_group.group_of(_resolve_process_group(name)) if name else job.current().world.queued()


def all_reduce(tensor: torch.Tensor, op: str, name: str) -> torch.Tensor:
    return _group(name).all_reduce(tensor, _XM_OPS.get(op, op))


def broadcast(tensor: torch.Tensor, source: int, name: str) -> torch.Tensor:
    return _group(name).broadcast(tensor, source)


def all_gather_into_tensor(tensor: torch.Tensor, size: int, name: str) -> torch.Tensor:
    return _group(name).all_gather(torch.atleast_1d(tensor)).flatten(0, 1)


def reduce_scatter_tensor(tensor: torch.Tensor, op: str, size: int, name: str) -> torch.Tensor:
    return _group(name).reduce_scatter(process_group.blocks(tensor, size, "reduce_scatter_tensor"), op)


def all_to_all_single(tensor: torch.Tensor, received: list[int], sent: list[int], name: str) -> torch.Tensor:
    return process_group.exchange_rows(_group(name), tensor, sent, received)


def shard_dim_alltoall(tensor: torch.Tensor, gather_dim: int, shard_dim: int, name: str) -> torch.Tensor:
    group = _group(name)
    return torch.cat(
        group.all_to_all(torch.stack(tensor.tensor_split(group.size, shard_dim))).unbind(), gather_dim
    )


def _coalesced(collective: Any) -> Any:
    return lambda tensors, *options: [collective(tensor, *options) for tensor in tensors]


def functionalized(function: Callable[..., T]) -> Callable[..., T]:
    """A tensor subclass dispatches with functionalization off, and XLA needs it for views and writes."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> T:
        with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.Functionalize, False):
            return function(*args, **kwargs)

    return wrapper


def _register(library: torch.library.Library, name: str, kernel: Callable[..., Any]) -> None:
    """Above functionalization, where the tensors are the ones that the rest of ddpx handles."""
    otherwise = torch.library.get_kernel(f"{library.ns}::{name}", "Functionalize")

    def dispatch(keys: torch.DispatchKeySet, *args: Any) -> Any:
        return kernel(*args) if keys.has(torch.DispatchKey.XLA) else otherwise.call_boxed(keys, *args)

    library.impl(name, dispatch, "Functionalize", with_keyset=True)
    library.impl(name, functionalized(kernel), "XLA", allow_override=True)


@patch(
    "Functional collectives on XLA tensors",
    Span.PROCESS,
    "torch_xla's ignore their group, and do nothing between CPU processes. The tensors outlive a run",
)
def kernels(changes: Changes) -> None:
    functional, dtensor = (torch.library.Library(name, "IMPL") for name in ("_c10d_functional", "_dtensor"))
    changes.callback(functional._destroy)
    changes.callback(dtensor._destroy)
    coalescable: list[Callable[..., Any]] = [all_reduce, all_gather_into_tensor, reduce_scatter_tensor]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every kernel that is overridden.
        for kernel in coalescable:
            _register(functional, kernel.__name__, kernel)
            _register(functional, f"{kernel.__name__}_coalesced", _coalesced(kernel))
        _register(functional, "broadcast", broadcast)
        _register(functional, "all_to_all_single", all_to_all_single)
        _register(functional, "wait_tensor", lambda tensor: tensor.clone())
        _register(dtensor, "shard_dim_alltoall", shard_dim_alltoall)
    # The graph orders a result before its uses, so it needs no wrapper that waits for it.
    changes.wrap(
        _functional_collectives,
        "_maybe_wrap_tensor",
        lambda wrap: lambda self: self if lazy.on_device(self) else wrap(self),
    )
