"""Collectives on CPU memory among fixed ranks: gloo, after a check that all ranks mean the same call.

Left to itself, gloo pairs up whatever calls come next. It mixes their data if the sizes agree, and
aborts the process if they do not.
"""

import collections
import concurrent.futures
import ctypes
import itertools
import os
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ddpx.background import in_background
from ddpx.collectives.history import CallHistory
from ddpx.collectives.shared_memory import SMALLEST_BYTES, SharedMemory
from ddpx.errors import DDPXError
from ddpx.host.processes import without_stdout
from ddpx.membership.monitor import Monitor
from ddpx.membership.rendezvous import Meeting, name_ranks
from ddpx.membership.waiting import POLL_SECONDS, Wait
from ddpx.transport import COMBINE, Collective, as_bytes

_HEADER_BYTES = 256
_POLL = timedelta(seconds=POLL_SECONDS)
# `Wait` keeps the deadline for ranks to arrive, since it knows who is compiling.
_NO_DEADLINE = timedelta(days=20)
REDUCE_OPS = (*COMBINE, "avg")


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def list_by_rank(ranks: Sequence[int], values: Sequence[Any]) -> str:
    """One line for each distinct value, with the ranks that hold it."""
    holders = collections.defaultdict(list)
    for rank, value in zip(ranks, values, strict=True):
        holders[str(value)].append(rank)
    return "".join(f"\n  {name_ranks(group)}: {value}" for value, group in holders.items())


def _different(ranks: Sequence[int], calls: Sequence[str | None]) -> str:
    return (
        f"the ranks called different collectives.{list_by_rank(ranks, calls)}\n"
        "A rank skipped one, passed another shape or dtype, or ran out of batches early."
    )


def _header(number: int, description: str) -> bytes:
    text = f"{number} {description}".encode()
    if len(text) > _HEADER_BYTES:
        text = text[: _HEADER_BYTES - 16] + b"... #%08x" % zlib.crc32(text)
    return text.ljust(_HEADER_BYTES)


def _keep_forever(value: Any) -> None:
    """Destroying gloo's objects waits for their operations, which may be stuck."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class Channel:
    """Each method fills `result`. Tensors are contiguous, and one thread calls at a time."""

    def __init__(
        self, ranks: tuple[int, ...], meeting: Meeting, monitor: Monitor, timeout: Callable[[], float]
    ):
        self.ranks, self.size, self.index = ranks, len(ranks), ranks.index(monitor.rank)
        self.calls: collections.Counter[str] = collections.Counter()
        self._meeting, self._monitor, self._timeout = meeting, monitor, timeout
        # That of the present call. Groups with the same ranks share a channel, and may differ in this.
        self._own_timeout: float | None = None
        self._gloo: Any = None
        self._shared: SharedMemory | None = None
        self._has_tried_sharing = False
        self._admitted = CallHistory()

    @property
    def is_connected(self) -> bool:
        return self._gloo is not None

    def run(self, call: Collective, tensor: torch.Tensor, result: torch.Tensor) -> None:
        self._own_timeout = call.members.timeout
        getattr(self, call.kind)(call.label, tensor, result, *call.options)

    def barrier(self, description: str, timeout: float | None = None) -> None:
        self._own_timeout = timeout
        self._agree("barrier", description)

    def admit(self, description: str, timeout: float | None = None) -> Wait:
        """Return once a device may launch this call, with the wait that is to watch it.

        The call that the history predicts needs no header, since all ranks have the same history. A rank that
        means another one launches nothing before all have sent a header, so different calls never meet.
        """
        self._own_timeout = timeout
        if description == self._admitted.expected:
            wait = Wait(self._monitor, description, self.ranks, timeout or self._timeout(), has_header=False)
        else:
            wait = self._agree("barrier", description)
        self._admitted.add(description)
        return wait

    def all_reduce(self, description: str, tensor: torch.Tensor, result: torch.Tensor, op: str) -> None:
        wait = self._agree("all_reduce", description)
        if shared := self._shared_for(wait, tensor):
            given, parts = (each.view(-1).tensor_split(self.size) for each in (tensor, result))
            shared.reduce_scatter(given, parts[self.index], op, meet := partial(self._numbers, wait, [0]))
            shared.fill_in(parts, meet)
        elif self.size == 2 and op == "sum" and result is not tensor:
            # One exchange where gloo's ring takes two. A sum of two is the same bits in either order.
            self._swap(wait, as_bytes(tensor), as_bytes(result))
            result.add_(tensor)
        else:
            self._reduce(wait, result.copy_(tensor), op)

    def broadcast(self, description: str, tensor: torch.Tensor, result: torch.Tensor, source: int) -> None:
        wait, options = self._agree("broadcast", description), c10d.BroadcastOptions()
        options.rootRank = source
        if self.index == source:
            result.copy_(tensor)
        if result.numel():
            self._move(wait, self._gloo.broadcast, options, [as_bytes(result)])

    def all_gather(self, description: str, tensor: torch.Tensor, result: torch.Tensor) -> None:
        wait = self._agree("all_gather", description)
        if shared := self._shared_for(wait, result):
            parts = as_bytes(result).tensor_split(self.size)
            parts[self.index].copy_(as_bytes(tensor))
            shared.fill_in(parts, partial(self._numbers, wait, [0]))
        elif self.size == 2:
            # The peer's half arrives in place, where gloo's all-gather would go through two more copies.
            own, other = as_bytes(result[self.index].copy_(tensor)), as_bytes(result[1 - self.index])
            self._swap(wait, own, other)
        elif result.numel():
            self._move(
                wait, self._gloo._allgather_base, c10d.AllgatherOptions(), as_bytes(result), as_bytes(tensor)
            )

    def reduce_scatter(self, description: str, tensor: torch.Tensor, result: torch.Tensor, op: str) -> None:
        wait = self._agree("reduce_scatter", description)
        if shared := self._shared_for(wait, tensor):
            parts = tensor.view(-1).tensor_split(self.size)
            shared.reduce_scatter(parts, result.view(-1), op, partial(self._numbers, wait, [0]))
        elif self.size == 2:
            # gloo's reduce-scatter is an all-reduce, which moves twice the data.
            self._swap(wait, as_bytes(tensor[1 - self.index]), as_bytes(result))
            COMBINE[op](result, tensor[self.index], out=result)
        else:
            result.copy_(self._reduce(wait, tensor.clone(), op)[self.index])

    def all_to_all(
        self,
        description: str,
        tensor: torch.Tensor,
        result: torch.Tensor,
        sent: list[int],
        received: list[int],
    ) -> None:
        """`sent` and `received` count the elements for, and from, each rank."""
        wait = self._agree("all_to_all", description)
        sizes = self._numbers(wait, sent + received).view(self.size, 2, self.size)
        for sender, receiver in itertools.islice((sizes[:, 0] != sizes[:, 1].T).nonzero().tolist(), 1):
            raise wait.error(
                f"rank {self.ranks[sender]} sends {sizes[sender, 0, receiver]} elements to "
                f"rank {self.ranks[receiver]}, which expects {sizes[receiver, 1, sender]}."
            )
        sent, received = ([count * tensor.itemsize for count in counts] for counts in (sent, received))
        self._exchange(wait, as_bytes(tensor), as_bytes(result), sent, received)

    def _numbers(self, wait: Wait, own: list[int]) -> torch.Tensor:
        """All-gather a few integers, as one row for each rank."""
        given = torch.tensor(own, device="cpu")
        rows = given.new_empty(self.size, len(own))
        self._move(wait, self._gloo._allgather_base, c10d.AllgatherOptions(), rows.view(-1), given)
        return rows

    def _shared_for(self, wait: Wait, tensor: torch.Tensor) -> SharedMemory | None:
        if self.size == 1 or tensor.nbytes < SMALLEST_BYTES:
            return None
        if not self._has_tried_sharing:
            self._shared = SharedMemory.open(self.index, lambda own: self._numbers(wait, own).tolist())
            self._has_tried_sharing = True
        return self._shared

    def _swap(self, wait: Wait, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        sizes = [0 if index == self.index else outgoing.numel() for index in range(2)]
        self._exchange(wait, outgoing, incoming, sizes, sizes)

    def _exchange(
        self, wait: Wait, outgoing: torch.Tensor, incoming: torch.Tensor, sent: list[int], received: list[int]
    ) -> None:
        self._move(wait, self._gloo.alltoall_base, c10d.AllToAllOptions(), incoming, outgoing, received, sent)

    def _reduce(self, wait: Wait, tensor: torch.Tensor, op: str) -> torch.Tensor:
        values = tensor.view(-1)
        if tensor.dtype == torch.bool:
            values, op = values.view(torch.uint8), {"sum": "max", "product": "min"}.get(op, op)
        elif tensor.dtype == torch.int16:  # gloo has no kernel for it.
            return tensor.copy_(self._reduce(wait, tensor.int(), op))
        elif tensor.is_complex():
            values = torch.view_as_real(values)
        options = c10d.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        if tensor.numel():
            self._move(wait, self._gloo.allreduce, options, [values])
        return tensor

    def _agree(self, kind: str, description: str) -> Wait:
        """Wait for every rank to arrive, and compare what each came to do."""
        self.calls[kind] += 1
        wait = Wait(self._monitor, description, self.ranks, self._own_timeout or self._timeout())
        if self._gloo is None:
            self._connect(wait)
        own = _header(wait.number, description)
        headers = bytearray(self.size * _HEADER_BYTES)
        tensors = (torch.frombuffer(memory, dtype=torch.uint8) for memory in (headers, bytearray(own)))
        self._finish(wait, self._gloo._allgather_base(*tensors), has_deadline=True)
        if headers != own * self.size:
            raise self._mismatch(wait, headers)
        return wait

    def _mismatch(self, wait: Wait, headers: bytearray) -> DDPXError:
        starts = range(0, len(headers), _HEADER_BYTES)
        rows = [headers[i : i + _HEADER_BYTES].decode(errors="replace").strip().split(" ", 1) for i in starts]
        numbers, calls = [int(row[0]) for row in rows], [row[-1] for row in rows]
        if (first := min(numbers)) == max(numbers):
            return wait.error(_different(self.ranks, calls))
        # The ranks that are ahead launched the predicted call, which can never end now.
        launched = self._admitted.earlier(wait.number - first) or self._admitted.expected
        calls = [
            call if number == first else str(launched) for number, call in zip(numbers, calls, strict=True)
        ]
        return wait.fail(_different(self.ranks, calls))

    def _raise_if_left_behind(self, wait: Wait) -> None:
        """A rank that launched the predicted call may be waiting for its device, and never send a header."""
        if (ahead := self._monitor.rank_past(wait.group, wait.number)) is not None:
            raise wait.fail(
                _different([self._monitor.rank, ahead], [wait.description, self._admitted.expected])
            )

    def _move(self, wait: Wait, operation: Callable[..., Any], options: Any, *arguments: Any) -> None:
        # gloo's own timeout ends the operation, so it cannot write to the buffers after they are freed.
        options.timeout = timedelta(seconds=wait.timeout)
        self._finish(wait, operation(*arguments, options), has_deadline=False)

    def _finish(self, wait: Wait, work: Any, has_deadline: bool) -> None:
        def is_done() -> bool:
            try:
                return work.wait(_POLL)
            except RuntimeError:
                if work.is_completed():
                    return work.wait()
            self._raise_if_left_behind(wait)
            return False

        try:
            wait.until(is_done, has_deadline)
        except BaseException:
            _keep_forever(work)
            raise

    def _connect(self, wait: Wait) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = _NO_DEADLINE, 1
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        place = {"interface": interface} if interface else {"hostname": self._meeting.address}
        try:
            options._devices = [gloo.create_device(**place)]
        except RuntimeError as error:
            raise DDPXError(f"Rank {self._monitor.rank} cannot open gloo on {place}: {error}") from None
        # A client of its own: a store runs one request at a time, and this one may wait long.
        shared: Any = self._meeting.store

        def connect() -> Any:
            return gloo(
                dist.PrefixStore(f"channel/{self.ranks}", shared.clone()), self.index, self.size, options
            )

        def is_connected() -> bool:
            if concurrent.futures.wait([connecting], POLL_SECONDS).done:
                self._gloo = connecting.result()
            return self._gloo is not None

        with without_stdout():
            connecting = in_background(connect)
            wait.until(is_connected)
        _keep_forever(self._gloo)
