"""What the rest of the back end may know about a kind of device."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.membership.identity import Placement
from ddpx.xla import lazy


class Device(ABC):
    kind: str
    # Whether XLA's own collectives reach other processes. If not, gloo runs inside the graph.
    has_collectives: bool
    # Whether ATen's kernels can take the place of XLA's slow ones.
    has_host_kernels = False
    runs_graphs = True
    # Whether the host may queue many steps. Where both share memory, each queued step holds its outputs.
    queues_steps: bool
    loads_compile_cache: bool

    def place(self, placement: Placement) -> Placement:
        """Complete a placement on one host with what the hardware knows, such as the other hosts of a pod."""
        return placement

    def agree(self, placement: Placement, store: dist.Store) -> None:  # noqa: B027
        """Settle with the other ranks, which have all arrived, whatever `start` needs to know."""

    @abstractmethod
    def start(self, placement: Placement) -> None:
        """Start the XLA runtime with one device in this process."""

    def replica_ids(self, everyone: Group) -> list[int]:
        """Each rank's index in XLA's replica groups, which need not be its rank."""
        return list(everyone.ranks)

    def before_step(self) -> None:  # noqa: B027
        """Called when the host has its batch, and is about to wait for the last step and launch the next."""

    def use_compile_cache(self, folder: str | os.PathLike[str] | None, placement: Placement) -> None:
        """Keep compiled graphs on disk, by default in the user's cache. Call before the first compile."""
        if folder is not None and not self.loads_compile_cache:
            raise DDPXError(
                f"cache_dir is set, but XLA cannot load cached graphs on {self.kind}. Leave it unset."
            )
        if folder is not None and lazy.compiles():
            raise DDPXError("cache_dir is set, but this process has already compiled graphs without it.")
        if folder is None and (not self.loads_compile_cache or "XLA_PERSISTENT_CACHE_PATH" in os.environ):
            return
        if not lazy.compiles():
            default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ddpx")
            xr.initialize_cache(str(Path(folder or default, f"{self.kind}-rank{placement.rank}")))

    def memory_stats(self) -> dict[str, Any]:
        return dict(xm.get_memory_info())
