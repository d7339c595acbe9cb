"""What the rest of the back end may know about a kind of device."""

from abc import ABC, abstractmethod
from typing import Any

import torch_xla.core.xla_model as xm

from ddpx.collectives.group import Group
from ddpx.collectives.job import Job
from ddpx.membership.identity import RankInfo


class Device(ABC):
    kind: str
    # Whether XLA's own collectives reach other processes. If not, gloo runs inside the graph.
    has_collectives: bool
    # Whether ATen's kernels can take the place of XLA's slow ones.
    has_host_kernels = False
    runs_graphs = True
    # Whether the host may queue many steps. Where both share memory, each queued step holds its outputs.
    queues_steps: bool
    # Whether its plugin may call Python while a graph runs.
    calls_back = False

    def locate(self, rank_info: RankInfo) -> RankInfo:
        """Add what the hardware knows to one host's `rank_info`, such as the other hosts of a pod."""
        return rank_info

    @abstractmethod
    def start(self, job: Job) -> None:
        """Start the XLA runtime with one device in this process. All ranks have arrived."""

    def replica_ids(self, everyone: Group) -> list[int]:
        """Each rank's index in XLA's replica groups, which need not be its rank."""
        return list(everyone.ranks)

    def before_step(self) -> None:  # noqa: B027
        """Called when the host has its batch, and is about to wait for the last step and launch the next."""

    @abstractmethod
    def route_compiles(self) -> None:
        """From now on, pass each compile to `compile_cache.load_or_compile`. It may be called again."""

    def memory_stats(self) -> dict[str, Any]:
        return dict(xm.get_memory_info())
