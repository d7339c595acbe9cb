"""Combine logged values only where the ranks mean the same key. Collectives go by order alone."""

import zlib

import torch

from ddpx.collectives import process_group
from ddpx.collectives.channel import list_by_rank
from ddpx.collectives.group import Group
from ddpx.errors import DDPXError

__replay_scope__ = "trusted"

_ADVICE = "With sync_dist=True, every rank must log the same keys"


def _tag(name: str) -> torch.Tensor:
    """A hash of the name, as bytes and their negatives, so that a sum, min or max shows a difference."""
    digits = torch.tensor(list(zlib.crc32(name.encode(errors="replace")).to_bytes(4)), device="cpu")
    return torch.cat([digits, -digits]).float()


def reduce(name: str, value: torch.Tensor, reduction: str, members: Group | None) -> torch.Tensor:
    """A step's value across `members`, followed by their tags of its name.

    The tag travels with the value because XLA's own collectives have no header to compare.
    """
    if members is None or members.size == 1:
        return value
    if members.backend.prefers_host:
        (value,) = members.backend.read([value])
    op = process_group.op_name(reduction).replace("mean", "avg")
    tagged = torch.cat([value.reshape(1), _tag(name).to(value.device, value.dtype)])
    combined = members.all_reduce(tagged, op)
    return torch.cat([combined[:1], combined[1:] / members.size]) if op == "sum" else combined


def value_of(reduced: torch.Tensor) -> torch.Tensor:
    return reduced[0] if reduced.dim() else reduced


def checked(name: str, reduced: torch.Tensor) -> torch.Tensor:
    """The value in a result of `reduce` that has reached the host."""
    # One rank in thousands moves a mean by less than 1, and a division may round.
    if reduced.dim() and not torch.allclose(reduced[1:].float(), _tag(name), rtol=1e-6, atol=0):
        raise DDPXError(
            f"This rank logged {name!r} at a point of its step where another rank logged another key. "
            f"{_ADVICE}, and a step's values in the same order."
        )
    return value_of(reduced)


def require_same_names(names: list[str], members: Group) -> None:
    """Every member calls this before it syncs an epoch's values."""
    label = "syncing logged values"
    try:
        by_rank = members.gather_objects(names, label)
    except DDPXError as error:
        if label not in str(error):
            raise
        raise DDPXError(f"{error}\nThis rank logged {', '.join(names)}. {_ADVICE}.") from error
    if any(each != names for each in by_rank):
        shared = set(names).intersection(*by_rank)
        own = [", ".join(name for name in each if name not in shared) or "none" for each in by_rank]
        raise DDPXError(f"{_ADVICE}. Those that some lack:{list_by_rank(members.ranks, own)}")
