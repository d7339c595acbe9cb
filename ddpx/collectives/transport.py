"""The one interface behind which collectives run, on the host or inside a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass(frozen=True)
class Members:
    """Who takes part in a collective, in the order of their data."""

    ranks: tuple[int, ...]
    # Every group that makes the same call at the same time, where these cover the job.
    partition: tuple[tuple[int, ...], ...] | None = None


class Transport(ABC):
    """Functions from a tensor to a new tensor. `op` is a key of `COMBINE`.

    `label` describes the call for error messages, and is equal on all members of a correct call.
    """

    def carries(self, members: Members) -> bool:
        """Whether these ranks can run a collective while the others do something else."""
        return True

    # Whether `all_to_all` takes counts that differ.
    carries_uneven_exchange = True

    @abstractmethod
    def all_reduce(self, label: str, members: Members, tensor: torch.Tensor, op: str) -> torch.Tensor: ...

    @abstractmethod
    def broadcast(self, label: str, members: Members, tensor: torch.Tensor, source: int) -> torch.Tensor:
        """Every bit of the tensor of member number `source`."""

    @abstractmethod
    def all_gather(self, label: str, members: Members, tensor: torch.Tensor) -> torch.Tensor:
        """The members' tensors, stacked along a new first dimension."""

    @abstractmethod
    def reduce_scatter(self, label: str, members: Members, tensor: torch.Tensor, op: str) -> torch.Tensor:
        """For member number `i`, the reduction of all members' `tensor[i]`."""

    @abstractmethod
    def all_to_all(
        self, label: str, members: Members, tensor: torch.Tensor, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        """Of a flat tensor, send the next `sent[i]` elements to member `i`, and get `received[i]` from it."""

    def has_unlaunched(self) -> bool:
        """Whether collectives are traced that have not been launched."""
        return False

    def drain(self) -> None:  # noqa: B027
        """Return once no launched collective can still use the host's channels."""

    def raise_if_failed(self) -> None:  # noqa: B027
        """Raise the error of a collective that failed on another thread."""
