"""The transport of eager CUDA ranks: NCCL, once all ranks are known to mean the same call.

NCCL waits for ever on a call that a rank skips, and mixes the data of calls that differ. So the ranks first
compare descriptions on the host, which does not wait for the GPU.
"""

import collections
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ddpx.collectives.job import Job
from ddpx.transport import Collective, Transport

_OPS = ("sum", "product", "min", "max")
_REDUCIBLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)


def _connect(store: dist.Store, index: int, size: int) -> Any:
    nccl: Any = dist.ProcessGroupNCCL  # Builds of torch without CUDA lack it.
    options = nccl.Options()
    options._timeout = timedelta(days=20)  # The job keeps the deadline, and can say who is missing.
    return nccl(store, index, size, options)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


class NcclTransport(Transport):
    waits_unseen = True

    def __init__(self, job: Job, device: torch.device, connect: Callable[..., Any] = _connect) -> None:
        self._job, self._device, self._connect = job, device, connect
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._in_flight: collections.deque[tuple[float, Any]] = collections.deque()

    def takes(self, call: Collective, tensor: torch.Tensor, may_queue: bool) -> bool:
        if tensor.device != self._device or call.is_uneven or not tensor.numel():
            return False
        return "reduce" not in call.kind or (call.options[0] in _OPS and tensor.dtype in _REDUCIBLE)

    def run(self, call: Collective, tensor: torch.Tensor) -> torch.Tensor:
        return self.begin(call, tensor)()

    def begin(self, call: Collective, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        ranks, tensor = call.members.ranks, tensor.detach().contiguous()
        channel = self._job.channel(ranks)
        channel.barrier(f"{call.label} on the GPU")
        if ranks not in self._communicators:
            store = dist.PrefixStore(f"nccl/{ranks}", self._job.meeting.store)
            self._communicators[ranks] = self._connect(store, channel.index, channel.size)
        result = tensor if call.may_overwrite else tensor.new_empty(call.shape)
        work = _start(self._communicators[ranks], call, tensor, result)
        self._in_flight.append((time.monotonic(), work))

        def finish() -> torch.Tensor:
            work.wait()  # The current stream waits, and the host goes on.
            return result

        return finish

    def blocked_since(self) -> float | None:
        while self._in_flight and self._in_flight[0][1].is_completed():
            self._in_flight.popleft()
        return self._in_flight[0][0] if self._in_flight else None

    def close(self, has_failed: bool) -> None:
        for communicator in self._communicators.values():
            communicator.abort() if has_failed else communicator.shutdown()


def _start(communicator: Any, call: Collective, tensor: torch.Tensor, result: torch.Tensor) -> Any:
    options: Any
    if call.kind == "all_gather":
        return communicator._allgather_base(_bytes(result), _bytes(tensor), c10d.AllgatherOptions())
    if call.kind == "all_to_all":
        return communicator.alltoall_base(_bytes(result), _bytes(tensor), [], [], c10d.AllToAllOptions())
    if call.kind == "broadcast":
        options = c10d.BroadcastOptions()
        (options.rootRank,) = call.options
        return communicator.broadcast([_bytes(result.copy_(tensor))], options)
    options = c10d.AllreduceOptions() if call.kind == "all_reduce" else c10d.ReduceScatterOptions()
    options.reduceOp = getattr(dist.ReduceOp, call.options[0].upper())
    if call.kind == "all_reduce":
        return communicator.allreduce([result.copy_(tensor).view(-1)], options)
    return communicator._reduce_scatter_base(result.view(-1), tensor.view(-1), options)
