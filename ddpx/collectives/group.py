"""Some ranks of the job, and the collectives among them."""

import contextlib
import pickle
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from ddpx import trace
from ddpx.backend import Backend
from ddpx.collectives import repeats
from ddpx.collectives.channel import REDUCE_OPS, Channel, describe
from ddpx.collectives.host import HostTransport
from ddpx.errors import DDPXError
from ddpx.padding import pad
from ddpx.transport import Collective, Members, Transport

T = TypeVar("T")
Watcher = Callable[[tuple[int, ...] | None], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    """Before each collective, call `watcher` with the shape that all ranks must give it, if there is one."""
    before = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(before)


@dataclass(frozen=True, eq=False)
class Group:
    """Collectives that return new tensors, without gradients.

    Each goes to the back end's transport if that takes it, and otherwise runs at once on the host.
    """

    members: Members
    # This process's rank in the job.
    rank: int
    backend: Backend
    transport: Transport
    channel_of: Callable[[tuple[int, ...]], Channel]
    # The transports of every back end that this process has started. They share the channels.
    all_transports: Collection[Transport] = ()
    may_queue: bool = False

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.members.ranks

    @property
    def size(self) -> int:
        return len(self.members.ranks)

    @property
    def index(self) -> int:
        return self.members.ranks.index(self.rank)

    def queued(self) -> "Group":
        """The same group, whose calls may be queued on the device even outside a step."""
        return replace(self, may_queue=True)

    def subgroup(self, partition: list[list[int]]) -> "Group":
        """This rank's group in `partition`, which lists groups by their members' positions in this one."""
        parts = tuple(tuple(self.ranks[index] for index in part) for part in partition)
        own = next((part for part in parts if self.rank in part), None)
        if own is None:
            raise DDPXError(f"Rank {self.rank} is in none of the groups {partition}.")
        is_whole_job = self.members.partition == (self.ranks,) and sum(map(len, parts)) == self.size
        return replace(self, members=Members(own, parts if is_whole_job else None))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        return self.begin_reducing("all_reduce", tensor, op)()

    def reduce_scatter(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """For the member at position `i`, the reduction of all members' `tensor[i]`."""
        return self.begin_reducing("reduce_scatter", tensor, op)()

    def begin_reducing(
        self,
        kind: str,
        tensor: torch.Tensor,
        op: str = "sum",
        in_background: bool = False,
        may_overwrite: bool = False,
        label: str | None = None,
    ) -> Callable[[], torch.Tensor]:
        """Start an `all_reduce` or a `reduce_scatter`, and return what waits for its result."""
        label, is_whole = label or f"{kind}({op}) of {describe(tensor)}", kind == "all_reduce"
        if self.size == 1:
            return _ready(_copy(tensor if is_whole else tensor[0]))
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        is_undefined = tensor.dtype == torch.bool if op == "avg" else op.startswith("b") and is_inexact
        if op not in REDUCE_OPS or is_undefined:
            raise DDPXError(f"{label} is not defined.")
        shape = tensor.shape if is_whole else tensor.shape[1:]
        options = ("sum" if op == "avg" else op,)
        call = Collective(kind, label, self.members, tuple(shape), options, may_overwrite=may_overwrite)
        transport = self._transport(call, tensor)
        finish = transport.begin(call, tensor) if in_background else _ready(transport.run(call, tensor))
        rounding = None if is_inexact else "trunc"  # As NCCL does. Lightning's `ddp` counts on it.
        return (lambda: finish().div(self.size, rounding_mode=rounding)) if op == "avg" else finish

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """The tensor of the member at position `source`."""
        label = f"broadcast(from rank {self.ranks[source]}) of {describe(tensor)}"
        return self._move(Collective("broadcast", label, self.members, tensor.shape, (source,)), tensor)

    def all_gather(self, tensor: torch.Tensor, label: str | None = None) -> torch.Tensor:
        """The members' tensors, stacked along a new first dimension."""
        if label is None and (evened := repeats.all_gather(self, tensor)) is not None:
            return evened
        return self.begin_gathering(tensor, label)()

    def begin_gathering(
        self, tensor: torch.Tensor, label: str | None = None, in_background: bool = False
    ) -> Callable[[], torch.Tensor]:
        """Start an `all_gather`, and return what waits for its result."""
        label = label or f"all_gather of {describe(tensor)}"
        call = Collective("all_gather", label, self.members, (self.size, *tensor.shape))
        if in_background and self.size > 1:
            return self._transport(call, tensor).begin(call, tensor)
        return _ready(self._move(call, tensor))

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        """Send `tensor[i]` to the member at position `i`, and stack what arrives."""
        counts, label = [tensor.numel() // self.size] * self.size, f"all_to_all of {describe(tensor)}"
        call = Collective("all_to_all", label, self.members, (tensor.numel(),), (counts, counts))
        return self._move(call, tensor.flatten()).view(tensor.shape)

    def exchange(self, flat: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """All-to-all of a flat tensor, with counts of elements that may differ from rank to rank."""
        label, shape = f"all_to_all of {flat.dtype}", (sum(received),)
        return self._move(Collective("all_to_all", label, self.members, shape, (sent, received), True), flat)

    def barrier(self, label: str = "barrier") -> None:
        if self.size > 1:
            if watcher := _watcher.get():
                watcher(())
            self._prepare_host()
            self.channel_of(self.ranks).barrier(label, self.members.timeout)

    def gather_objects(self, value: T, label: str = "all_gather_object") -> list[T]:
        if self.size == 1:
            return [value]
        payload = _pickled(value)
        lengths = self.all_gather(torch.tensor(len(payload), device="cpu"), label).tolist()
        rows = self.all_gather(pad(payload, 0, max(lengths)), label)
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

    def _move(self, call: Collective, tensor: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return _copy(tensor if tensor.shape == call.shape else tensor.reshape(call.shape))
        return self._transport(call, tensor).run(call, tensor)

    def _transport(self, call: Collective, tensor: torch.Tensor) -> Transport:
        if tensor.is_sparse or not (tensor.is_cpu or self.backend.holds(tensor)):
            raise DDPXError(
                f"Collectives take dense tensors on the CPU or on {self.backend.device}, "
                f"not {tensor.layout} on {tensor.device}."
            )
        if watcher := _watcher.get():
            is_pickled = tensor.dtype == torch.uint8 and tensor.dim() == 1
            watcher(None if is_pickled or call.label.startswith("all_gather_uneven") else tuple(tensor.shape))
        if not self.transport.takes(call, tensor, self.may_queue):
            self._prepare_host()
            return HostTransport(self.backend, self.channel_of)
        for other in self.all_transports:
            if other is not self.transport:
                other.drain()
        return self.transport

    def _prepare_host(self) -> None:
        """All of a rank's collectives must reach the channels in the order of the program."""
        trace.prevent_replay(
            "runs a collective on the host. Give it device tensors, and leave find_unused_parameters off"
        )
        for transport in self.all_transports:
            transport.drain()


def _ready(result: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: result


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _pickled(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
