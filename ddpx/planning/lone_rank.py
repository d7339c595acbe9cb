"""A job of any size in which only rank 0 exists."""

import os
from typing import Any

import torch

from ddpx.backends.xla.backend import XlaBackend
from ddpx.backends.xla.planning.stand_in_device import StandInDevice
from ddpx.collectives import job
from ddpx.membership.identity import RankInfo
from ddpx.planning.targets import Target
from ddpx.transport import Collective


class _Mirror:
    """Takes the place of a channel, and answers for the other ranks with this one's values."""

    def barrier(self, label: str, timeout: float | None = None) -> None:
        pass

    def run(self, call: Collective, tensor: torch.Tensor, result: torch.Tensor) -> None:
        if call.kind == "all_to_all":
            result.fill_(1)
        else:
            own = tensor[0] if call.kind == "reduce_scatter" else tensor
            result.copy_(own * len(call.members.ranks) if call.options == ("sum",) else own)


class _LoneRank(job.Job):
    def __init__(self, rank_info: RankInfo) -> None:
        super().__init__(RankInfo(), timeout=1800)
        self.rank_info = rank_info

    def channel(self, ranks: tuple[int, ...]) -> Any:
        return _Mirror()


def join(target: Target) -> XlaBackend:
    """Make this process rank 0 of the target's chips, each on a host. Nothing listens or connects."""
    rank_info = RankInfo(world_size=target.chips, port=1)
    os.environ.update(rank_info.as_environment(), NODE_RANK="0")
    alone = _LoneRank(rank_info)
    alone.use(backend := XlaBackend(StandInDevice(target.chip.platform)))
    job.make_current(alone)
    return backend
