"""A job of any size in which only rank 0 exists."""

import os
from typing import Any

import torch

from ddpx.collectives import job
from ddpx.planning.targets import Target
from ddpx.runtime import reads, stand_in, xla
from ddpx.runtime.devices.cpu import Cpu
from ddpx.runtime.placement import Placement


class _StandIn(Cpu):
    """Traces on a CPU client what an accelerator would: XLA's own collectives, and no host kernels."""

    has_collectives = True

    def __init__(self, platform: str) -> None:
        self._platform = platform

    def start(self, placement: Placement) -> None:
        super().start(placement)
        if self._platform == "tpu":  # torch_xla lowers alike for every other platform.
            stand_in.choose("tpu")
        xla.follow_matmul_precision()

    def use_host_kernels(self, enabled: bool) -> None:
        pass


class _Mirror:
    """Takes the place of a channel, and answers for the other ranks with this one's values."""

    def __init__(self, size: int) -> None:
        self._size = size

    def barrier(self, label: str) -> None:
        pass

    def all_reduce(self, label: str, tensor: torch.Tensor, result: torch.Tensor, op: str) -> None:
        result.copy_(tensor * self._size if op == "sum" else tensor)

    def reduce_scatter(self, label: str, tensor: torch.Tensor, result: torch.Tensor, op: str) -> None:
        self.all_reduce(label, tensor[0], result, op)

    def broadcast(self, label: str, tensor: torch.Tensor, result: torch.Tensor, *_: Any) -> None:
        result.copy_(tensor)

    all_gather = broadcast

    def all_to_all(self, label: str, tensor: torch.Tensor, result: torch.Tensor, *_: Any) -> None:
        result.fill_(1)


class _LoneRank(job.Job):
    def __init__(self, placement: Placement, platform: str) -> None:
        super().__init__(_StandIn(platform), Placement(), timeout=1800, store=None)
        self.placement = placement
        self.transport = self._graph_transport()
        self.world = self.group(range(placement.world_size))
        reads.access.has_unlaunched_collectives = self.transport.has_unlaunched

    def channel(self, ranks: tuple[int, ...]) -> Any:
        return _Mirror(len(ranks))

    def _replica_ids(self) -> list[int]:
        return list(range(self.placement.world_size))


def join(target: Target) -> None:
    """Make this process rank 0 of the target's chips, each on a host. Nothing listens or connects."""
    placement = Placement(world_size=target.chips, port=1)
    os.environ.update(placement.as_environment(), NODE_RANK="0")
    job._current = _LoneRank(placement, target.chip.platform)
