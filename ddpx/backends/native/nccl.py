"""The transport of eager CUDA ranks: NCCL, for calls that all ranks are known to mean.

NCCL waits for ever on a call that a rank skips, and mixes the data of calls that differ. So each call first
passes `Channel.admit`, and a watchdog keeps its deadline.
"""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ddpx.backends.native.in_flight import InFlight, Watchdog
from ddpx.backends.native.transport import EagerTransport
from ddpx.collectives.job import Job
from ddpx.host import processes
from ddpx.membership.waiting import POLL_SECONDS
from ddpx.transport import Collective, as_bytes, dense

T = TypeVar("T")
_OPS = ("sum", "product", "min", "max")
_REDUCIBLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)
_HINT = "Set NCCL_DEBUG=INFO to see why, and NCCL_SOCKET_IFNAME if NCCL chose the wrong network interface."


def _connect(store: dist.Store, index: int, size: int) -> Any:
    nccl: Any = dist.ProcessGroupNCCL  # Builds of torch without CUDA lack it.
    options = nccl.Options()
    options._timeout = timedelta(days=20)  # The watchdog keeps the deadline, and can say who is missing.
    return nccl(store, index, size, options)


class NcclTransport(EagerTransport):
    overlaps = True

    def __init__(self, job: Job, device: torch.device, connect: Callable[..., Any] = _connect) -> None:
        self._job, self._device, self._connect = job, device, connect
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._watchdog = Watchdog(device)
        self._disconnecting_since: float | None = None

    def takes(self, call: Collective, tensor: torch.Tensor, may_queue: bool) -> bool:
        if tensor.device != self._device or call.is_uneven or not tensor.numel():
            return False
        return "reduce" not in call.kind or (call.options[0] in _OPS and tensor.dtype in _REDUCIBLE)

    def _begin(self, call: Collective, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        ranks, tensor = call.members.ranks, dense(tensor.detach())
        result = tensor if call.may_overwrite else tensor.new_empty(call.shape)
        wait = self._job.channel(ranks).admit(f"{call.label} on the GPU", call.members.timeout)
        wait.hint = _HINT
        # Before the launch, since a group's first one blocks until NCCL has connected all its ranks.
        in_flight = self._watchdog.add(wait)
        works = [_attempt(in_flight, lambda: _start(self._communicator(ranks), call, tensor, result))]
        in_flight.is_done = works[0].is_completed

        def finish() -> torch.Tensor:
            if works:
                _attempt(in_flight, works.pop().wait)  # The current stream waits, and the host goes on.
                # A work owns its outputs, and would keep them for as long as the GPU lags behind the host.
                in_flight.is_done = self._event_on_current_stream().query
            return result

        return finish

    def _communicator(self, ranks: tuple[int, ...]) -> Any:
        if ranks not in self._communicators:
            # A client of its own: a store runs one request at a time, and NCCL's wait for its id may be long.
            store = dist.PrefixStore(f"nccl/{ranks}", self._job.meeting.store.clone())  # type: ignore[attr-defined]
            self._communicators[ranks] = self._connect(store, self._job.channel(ranks).index, len(ranks))
        return self._communicators[ranks]

    def _event_on_current_stream(self) -> Any:
        module = torch.get_device_module(self._device)
        event = module.Event()
        event.record(module.current_stream(self._device))
        return event

    def blocked_since(self) -> float | None:
        return self._disconnecting_since or self._watchdog.oldest_since()

    def close(self, has_failed: bool) -> None:
        while not has_failed and self._watchdog.oldest_since() is not None:
            if self._job.has_failed:
                processes.exit_now(self._job.monitor.departures[self._job.rank_info.rank].reason)
            time.sleep(POLL_SECONDS)

    def disconnect(self, has_failed: bool) -> None:
        self._disconnecting_since = time.monotonic()
        communicators = list(self._communicators.values())
        if has_failed and communicators:
            # As one group, as torch does it. One by one, the aborts can wait for each other.
            communicators[0]._group_start()
            for communicator in communicators:
                communicator.abort()
            communicators[0]._group_end()
        else:
            for ranks in sorted(self._communicators):  # Each waits for its peers, so all take one order.
                self._communicators[ranks].shutdown()
        self._disconnecting_since = None


def _attempt(in_flight: InFlight, action: Callable[[], T]) -> T:
    """NCCL reports only that a connection failed, so its errors get the cause that the monitor knows."""
    try:
        return action()
    except BaseException as error:
        in_flight.is_done = lambda: True
        if isinstance(error, dist.DistError):
            raise in_flight.wait.explain(error) from None
        raise


def _start(communicator: Any, call: Collective, tensor: torch.Tensor, result: torch.Tensor) -> Any:
    options: Any
    if call.kind == "all_gather":
        return communicator._allgather_base(as_bytes(result), as_bytes(tensor), c10d.AllgatherOptions())
    if call.kind == "all_to_all":
        return communicator.alltoall_base(as_bytes(result), as_bytes(tensor), [], [], c10d.AllToAllOptions())
    if call.kind == "broadcast":
        options = c10d.BroadcastOptions()
        (options.rootRank,) = call.options
        return communicator.broadcast([as_bytes(result.copy_(tensor))], options)
    options = c10d.AllreduceOptions() if call.kind == "all_reduce" else c10d.ReduceScatterOptions()
    options.reduceOp = getattr(dist.ReduceOp, call.options[0].upper())
    if call.kind == "all_reduce":
        return communicator.allreduce([result.copy_(tensor).view(-1)], options)
    return communicator._reduce_scatter_base(result.view(-1), tensor.view(-1), options)
