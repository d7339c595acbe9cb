"""The one interface behind which collectives run, on the host or on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

__replay_scope__ = "trusted"

COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Its values, in order, in the memory itself. A conjugate view only has a flag."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a dense tensor. A single element is contiguous with any stride, so this sets it."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@dataclass(frozen=True)
class Members:
    """Who takes part in a collective, in the order of their data."""

    ranks: tuple[int, ...]
    # Every group that makes the same call at the same time, where these cover the job.
    partition: tuple[tuple[int, ...], ...] | None = None
    # How many seconds they wait for one another, if not as long as the job's ranks do.
    timeout: float | None = None


@dataclass(frozen=True)
class Collective:
    """One call. By `kind`, its result is:

    - `all_reduce`, with a key of `COMBINE` for an option: the reduction of the members' tensors.
    - `reduce_scatter`, likewise: for member number `i`, the reduction of all members' `tensor[i]`.
    - `broadcast`, with a member's number: every bit of that member's tensor.
    - `all_gather`: the members' tensors, stacked.
    - `all_to_all`, with the counts of elements sent to and received from each member: those received.
    """

    kind: str
    # Describes the call for error messages, and is equal on all members of a correct call.
    label: str
    members: Members
    shape: tuple[int, ...]
    options: tuple[Any, ...] = ()
    # Whether the counts of an `all_to_all` may differ from member to member.
    is_uneven: bool = False
    # Whether the result of an `all_reduce` may take the memory of its input, which is contiguous.
    may_overwrite: bool = False


class Transport(ABC):
    # Whether its waits are out of Python's sight, so that only ending the process can cut one short.
    waits_unseen = False
    # Whether a call that is made early runs beside the work that follows it.
    overlaps = False

    def takes(self, call: Collective, tensor: torch.Tensor, may_queue: bool) -> bool:
        """What it leaves goes through the host. With `may_queue`, the caller needs no result at once."""
        return True

    @abstractmethod
    def run(self, call: Collective, tensor: torch.Tensor) -> torch.Tensor:
        """The result, as a new tensor unless `call.may_overwrite`."""

    def begin(self, call: Collective, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start the call, and return what waits for its result. `tensor` must not change meanwhile."""
        result = self.run(call, tensor)
        return lambda: result

    def hold_back(self, anchor: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs of the next calls, which are not to start before `anchor` is computed."""
        return tensors

    def drain(self) -> None:  # noqa: B027
        """Return once no earlier call can still use the host's channels, and raise if one failed."""

    def blocked_since(self) -> float | None:
        """When, by `time.monotonic`, the present wait for the device began. Called from another thread."""
        return None

    def close(self, has_failed: bool) -> None:  # noqa: B027
        """This rank is about to leave the job. Unless it has failed, let the launched calls end."""

    def disconnect(self, has_failed: bool) -> None:  # noqa: B027
        """The other ranks have been told that this one left, so this may wait for them to leave too."""
