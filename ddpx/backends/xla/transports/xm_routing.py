"""Send `xm`'s collectives through ddpx.

The bindings under `xm` are replaced, not `xm`'s functions, so names imported earlier are covered too.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from ddpx.errors import DDPXError
from ddpx.membership.identity import RankInfo
from ddpx.patches import Changes, Span, patch

Groups = list[list[int]]
_OPS = {"sum": "sum", "mul": "product", "min": "min", "max": "max", "and": "band", "or": "bor"}
_NOT_CARRIED = {
    "_xla_collective_permute": "xm.collective_permute",
    "_xla_send": "xm.send",
    "_xla_recv": "xm.recv",
}


class _Bindings:
    """Methods named after the bindings that they replace. `token` is XLA's, and passes through unused."""

    def __init__(self, group_of: Callable[[Groups], Any]) -> None:
        self._group_of = group_of

    def all_reduce(
        self, op: str, tensor: torch.Tensor, scale: float, groups: Groups, *_: Any
    ) -> torch.Tensor:
        return _scaled(self._group_of(groups).all_reduce(tensor, _OPS[op]), scale)

    def all_reduce_inplace(self, op: str, tensors: list[torch.Tensor], *options: Any) -> None:
        for tensor in tensors:
            tensor.detach().copy_(self.all_reduce(op, tensor, *options))

    def all_gather(self, tensor: torch.Tensor, dim: int, count: int, groups: Groups, *_: Any) -> torch.Tensor:
        return torch.cat(self._group_of(groups).all_gather(torch.atleast_1d(tensor)).unbind(), dim)

    def all_gather_coalesced(self, tensors: list[torch.Tensor], token: Any, *options: Any) -> list[Any]:
        return [*(self.all_gather(tensor, *options) for tensor in tensors), token]

    def all_gather_out(self, output: torch.Tensor, tensor: torch.Tensor, token: Any, *options: Any) -> Any:
        return self.all_gather_coalesced_out([output], [tensor], token, *options)

    def all_gather_coalesced_out(self, outputs: list[torch.Tensor], *arguments: Any) -> Any:
        return _fill(outputs, self.all_gather_coalesced(*arguments))

    def reduce_scatter(
        self,
        op: str,
        tensor: torch.Tensor,
        token: Any,
        scale: float,
        dim: int,
        count: int,
        groups: Groups,
        *_: Any,
    ) -> tuple[torch.Tensor, Any]:
        group = self._group_of(groups)
        return _scaled(group.reduce_scatter(_blocks(tensor, dim, count, group.size), _OPS[op]), scale), token

    def reduce_scatter_coalesced(
        self, op: str, tensors: list[torch.Tensor], token: Any, *options: Any
    ) -> list[Any]:
        return [*(self.reduce_scatter(op, tensor, token, *options)[0] for tensor in tensors), token]

    def reduce_scatter_out(self, op: str, output: torch.Tensor, tensor: torch.Tensor, *arguments: Any) -> Any:
        return self.reduce_scatter_coalesced_out(op, [output], [tensor], *arguments)

    def reduce_scatter_coalesced_out(self, op: str, outputs: list[torch.Tensor], *arguments: Any) -> Any:
        return _fill(outputs, self.reduce_scatter_coalesced(op, *arguments))

    def all_to_all(
        self,
        tensor: torch.Tensor,
        token: Any,
        split_dim: int,
        concat_dim: int,
        count: int,
        groups: Groups,
        *_: Any,
    ) -> tuple[torch.Tensor, Any]:
        group = self._group_of(groups)
        return torch.cat(
            group.all_to_all(_blocks(tensor, split_dim, count, group.size)).unbind(), concat_dim
        ), token

    def collective_broadcast(
        self, tensors: list[torch.Tensor], root_ordinal: int = 0, groups: Any = None, pin_layout: bool = True
    ) -> None:
        group = self._group_of(groups or [])
        if root_ordinal not in group.ranks:
            raise DDPXError(
                f"xm.collective_broadcast: root {root_ordinal} is not among ranks {list(group.ranks)}."
            )
        for tensor in tensors:
            tensor.detach().copy_(group.broadcast(tensor, group.ranks.index(root_ordinal)))

    def xla_rendezvous(
        self, payload: bytes = b"", ordinals: Any = None, tag: str | None = None
    ) -> list[bytes]:
        group = self._group_of([])
        if ordinals and len(ordinals) != group.size:
            raise DDPXError("xm.rendezvous is carried for all ranks only.")
        if not isinstance(payload, bytes):
            raise TypeError(f"`payload` must be bytes, not {type(payload)}")
        torch_xla.sync()
        return group.gather_objects(payload, f"xm.rendezvous({tag!r})")


def _scaled(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    return tensor if scale == 1 else (tensor * scale).to(tensor.dtype)


def _blocks(tensor: torch.Tensor, dim: int, count: int, ranks: int) -> torch.Tensor:
    if count != ranks or tensor.shape[dim] % count:
        raise DDPXError(
            f"Cannot split dimension {dim} of {tuple(tensor.shape)} in {count} among {ranks} ranks."
        )
    return torch.stack(tensor.tensor_split(count, dim))


def _fill(outputs: list[torch.Tensor], results_and_token: list[Any]) -> Any:
    for output, result in zip(outputs, results_and_token[:-1], strict=True):
        output.detach().copy_(result)
    return results_and_token[-1]


def _refuse(name: str) -> Callable[..., None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise DDPXError(f"{name} is not carried between ddpx's ranks.")

    return refuse


@patch(
    "`xm`'s collectives and ranks, in a job of several ranks",
    Span.PROCESS,
    "XLA's own do nothing on a CPU, and order a TPU's ranks by chip. The job outlives a run",
)
def routing(changes: Changes, rank_info: RankInfo, group_of: Callable[[Groups], Any]) -> None:
    """`group_of(groups)` returns the group that holds this rank, whose collectives stay lazy."""
    ours, bindings = _Bindings(group_of), torch_xla._XLAC
    for name in vars(_Bindings):
        if name.startswith(("all_", "reduce_")):
            changes.set(bindings, f"_xla_{name}", getattr(ours, name))
    for binding, name in _NOT_CARRIED.items():
        changes.set(bindings, binding, _refuse(name))
    changes.set(xm, "collective_broadcast", ours.collective_broadcast)
    changes.set(xm, "xla_rendezvous", ours.xla_rendezvous)
    changes.set(bindings, "_xla_get_process_index", lambda: rank_info.rank)
    changes.set(bindings, "_xla_get_num_processes", lambda: rank_info.world_size)
    changes.set(xr, "global_device_count", lambda: rank_info.world_size)
    changes.set(xr, "_WORLD_SIZE", rank_info.world_size)
    changes.set(xr, "_ORDINAL", rank_info.rank)
    changes.environ(
        PJRT_LOCAL_PROCESS_RANK=str(rank_info.local_rank),
        PJRT_LOCAL_PROCESS_COUNT=str(rank_info.local_world_size),
    )
