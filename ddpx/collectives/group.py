"""Some ranks of the job, and the collectives among them."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from ddpx.collectives.channel import REDUCE_OPS, Channel, describe
from ddpx.collectives.transport import Members, Transport
from ddpx.errors import DDPXError
from ddpx.runtime import reads, trace, xla

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Group:
    """Collectives that return new tensors, without gradients.

    Inside a compiled step, those on XLA tensors become part of the graph. All others run at once.
    """

    members: Members
    # This process's rank in the job.
    rank: int
    graph: Transport
    host: Transport
    channel_of: Callable[[tuple[int, ...]], Channel]
    # Trace collectives on XLA tensors outside a compiled step too, as `xm`'s are.
    is_lazy: bool = False

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.members.ranks

    @property
    def size(self) -> int:
        return len(self.members.ranks)

    @property
    def index(self) -> int:
        return self.members.ranks.index(self.rank)

    def lazy(self) -> "Group":
        return replace(self, is_lazy=True)

    def subgroup(self, partition: list[list[int]]) -> "Group":
        """The part that holds this rank, of a partition given by positions in this group."""
        parts = tuple(tuple(self.ranks[index] for index in part) for part in partition)
        own = next((part for part in parts if self.rank in part), None)
        if own is None:
            raise DDPXError(f"Rank {self.rank} is in none of the groups {partition}.")
        is_whole_job = self.members.partition == (self.ranks,) and sum(map(len, parts)) == self.size
        return replace(self, members=Members(own, parts if is_whole_job else None))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        label = f"all_reduce({op}) of {describe(tensor)}"
        return self._reducing("all_reduce", label, tensor, op) if self.size > 1 else _copy(tensor)

    def reduce_scatter(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """For the member at position `i`, the reduction of all members' `tensor[i]`."""
        label = f"reduce_scatter({op}) of {describe(tensor)}"
        return self._reducing("reduce_scatter", label, tensor, op) if self.size > 1 else _copy(tensor[0])

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """The tensor of the member at position `source`."""
        label = f"broadcast(from rank {self.ranks[source]}) of {describe(tensor)}"
        if self.size == 1:
            return _copy(tensor)
        return self._transport(tensor).broadcast(label, self.members, tensor, source)

    def all_gather(self, tensor: torch.Tensor, label: str | None = None) -> torch.Tensor:
        """The members' tensors, stacked along a new first dimension."""
        if self.size == 1:
            return _copy(tensor[None])
        return self._transport(tensor).all_gather(
            label or f"all_gather of {describe(tensor)}", self.members, tensor
        )

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        """Send `tensor[i]` to the member at position `i`, and stack what arrives."""
        if self.size == 1:
            return _copy(tensor)
        counts, label = [tensor.numel() // self.size] * self.size, f"all_to_all of {describe(tensor)}"
        flat = self._transport(tensor).all_to_all(label, self.members, tensor.flatten(), counts, counts)
        return flat.view(tensor.shape)

    def exchange(self, flat: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """All-to-all of a flat tensor, with counts of elements that may differ from rank to rank."""
        if self.size == 1:
            return _copy(flat)
        transport = self._transport(flat, graph_can=self.graph.carries_uneven_exchange)
        return transport.all_to_all(f"all_to_all of {flat.dtype}", self.members, flat, sent, received)

    def barrier(self, label: str = "barrier") -> None:
        if self.size > 1:
            self._prepare_host()
            self.channel_of(self.ranks).barrier(label)

    def gather_objects(self, value: T, label: str = "all_gather_object") -> list[T]:
        if self.size == 1:
            return [value]
        payload = _pickled(value)
        lengths = self.all_gather(torch.tensor(len(payload), device="cpu"), label).tolist()
        rows = self.all_gather(torch.nn.functional.pad(payload, (0, max(lengths) - len(payload))), label)
        return [
            pickle.loads(row[:length].numpy().tobytes()) for row, length in zip(rows, lengths, strict=True)
        ]

    def broadcast_object(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        payload = _pickled(value if self.index == source else None)
        label = f"broadcast_object(from rank {self.ranks[source]})"
        length = int(self.all_gather(torch.tensor(len(payload), device="cpu"), label)[source])
        payload = self.broadcast(payload if self.index == source else payload.new_empty(length), source)
        return value if self.index == source else pickle.loads(payload.numpy().tobytes())

    def _reducing(self, method: str, label: str, tensor: torch.Tensor, op: str) -> torch.Tensor:
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        if op not in REDUCE_OPS or (op == "avg" and not is_inexact) or (op.startswith("b") and is_inexact):
            raise DDPXError(f"{label} is not defined.")
        transport = self._transport(tensor)
        if op != "avg":
            return getattr(transport, method)(label, self.members, tensor, op)
        return getattr(transport, method)(label, self.members, tensor, "sum") / self.size

    def _transport(self, tensor: torch.Tensor, graph_can: bool = True) -> Transport:
        if tensor.is_sparse or tensor.device.type not in ("cpu", "xla"):
            raise DDPXError(
                f"Collectives take dense CPU or XLA tensors, not {tensor.layout} on {tensor.device}."
            )
        traceable = xla.on_device(tensor) and graph_can and self.graph.carries(self.members)
        if traceable and (self.is_lazy or xla.in_compiled_step()):
            return self.graph
        self._prepare_host()
        return self.host

    def _prepare_host(self) -> None:
        """All of a rank's collectives must reach the channels in the order of the program."""
        trace.prevent_replay("runs a collective on the host")
        if not xla.in_compiled_step() and self.graph.has_unlaunched():
            xla.launch_pending()
        self.graph.drain()
        reads.check_values()  # Before the other ranks go on to report or save what this one spoiled.


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _pickled(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
