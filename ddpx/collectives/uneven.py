"""All-gather of tensors whose lengths differ from rank to rank."""

from typing import Any, overload

import torch
import torch.distributed as dist

from ddpx import trace
from ddpx.collectives import autograd, process_group
from ddpx.collectives.channel import describe, list_by_rank
from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.padding import pad


def _agree_on_lengths(tensor: torch.Tensor, dim: int, group: Group) -> list[int]:
    """Every rank's length along `dim`. If the tensors do not match, all ranks raise."""
    is_valid = -tensor.dim() <= dim < tensor.dim()
    dim = dim % tensor.dim() if is_valid else dim
    rest = [size for axis, size in enumerate(tensor.shape) if axis != dim]
    own = (
        (is_valid, dim, rest, tensor.dtype),
        tensor.shape[dim] if is_valid else 0,
        f"{describe(tensor)}, dim={dim}",
    )
    kinds, lengths, descriptions = zip(*group.gather_objects(own, "all_gather_uneven"), strict=True)
    if not is_valid or any(kind != kinds[0] for kind in kinds):
        raise DDPXError(
            "all_gather_uneven needs tensors that have dimension `dim` and differ in nothing else:"
            + list_by_rank(group.ranks, descriptions)
        )
    return list(lengths)


class _GatherOnHost(torch.autograd.Function):
    """Pads and trims on the host, since on the device each new length would be a new graph."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dim: int, lengths: list[int], group: Group) -> torch.Tensor:
        ctx.layout = dim, lengths, group
        (values,) = group.backend.read([tensor])
        padded = pad(values, dim, max(lengths))
        rows = group.all_gather(padded, f"all_gather_uneven of {describe(padded)}")
        whole = torch.cat(
            [row.narrow(dim, 0, length) for row, length in zip(rows, lengths, strict=True)], dim
        )
        return whole if tensor.is_cpu else group.backend.upload([whole])[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        dim, lengths, group = ctx.layout
        (values,) = group.backend.read([gradient])
        parts = torch.stack([pad(part, dim, max(lengths)) for part in values.split(lengths, dim)])
        own = group.reduce_scatter(parts).narrow(dim, 0, lengths[group.index])
        return own if gradient.is_cpu else group.backend.upload([own])[0], None, None, None


def _gather_padded(
    tensor: torch.Tensor, dim: int, group: Group, max_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if not -tensor.dim() <= dim < tensor.dim() or tensor.shape[dim] > max_size:
        raise DDPXError(
            f"all_gather_uneven: rank {group.rank} has {describe(tensor)}, "
            f"which does not fit max_size={max_size} along dim={dim}."
        )
    dim, length = dim % tensor.dim(), torch.tensor(tensor.shape[dim], device="cpu")
    padded = pad(tensor, dim, max_size)
    rows = autograd.all_gather(padded, group, f"all_gather_uneven(dim={dim}), padded to {describe(padded)}")
    lengths = group.all_gather(length if tensor.is_cpu else trace.feed(lambda: length, group.backend.upload))
    return torch.cat(rows.unbind(), dim), lengths


@overload
def all_gather_uneven(
    tensor: torch.Tensor, dim: int = 0, group: dist.ProcessGroup | None = None, max_size: None = None
) -> torch.Tensor: ...


@overload
def all_gather_uneven(
    tensor: torch.Tensor, dim: int = 0, group: dist.ProcessGroup | None = None, *, max_size: int
) -> tuple[torch.Tensor, torch.Tensor]: ...


def all_gather_uneven(
    tensor: torch.Tensor, dim: int = 0, group: dist.ProcessGroup | None = None, max_size: int | None = None
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Concatenate every rank's tensor along `dim`, in rank order. Gradients flow back, summed over ranks.

    With `max_size`, the result has a static shape and causes no graph break: it is
    `(rows, lengths)`, where each rank's part of `rows` is padded with zeros to `max_size`.
    """
    members = process_group.group_of(group)
    if max_size is not None:
        return _gather_padded(tensor, dim, members, max_size)
    lengths = _agree_on_lengths(tensor, dim, members)
    return _GatherOnHost.apply(tensor, dim % tensor.dim(), lengths, members)
