"""An NVIDIA GPU, through OpenXLA's CUDA plugin: torch_xla has no CUDA client of its own any more."""

import os
from typing import Any

import torch.distributed as dist
import torch_xla.runtime as xr
from torch_xla.experimental import plugins

from ddpx.host import hardware
from ddpx.membership.identity import Placement, free_port
from ddpx.patches import Changes, Span, patch
from ddpx.xla import cuda_plugin, lazy, pjrt_table
from ddpx.xla.devices.accelerator import Accelerator


class _Plugin(plugins.DevicePlugin):
    def __init__(self, path: str, placement: Placement, index: int) -> None:
        super().__init__()
        self._path, self._placement, self._index = path, placement, index

    def library_path(self) -> str:
        return self._path

    def client_create_options(self) -> dict[str, Any]:
        return {
            "platform_name": "gpu",
            "visible_devices": [self._index],
            "memory_fraction": cuda_plugin.GPU_MEMORY_SHARE,
            # To the plugin, each process is a node.
            "node_id": self._placement.rank,
            "num_nodes": self._placement.world_size,
        }

    def requires_xla_coordinator(self) -> bool:
        return self._placement.world_size > 1


@patch("`XLA_FLAGS`, on a GPU", Span.PROCESS, "XLA reads them once, and overlaps no collective without them")
def _flags(changes: Changes) -> None:
    changes.environ(XLA_FLAGS=cuda_plugin.xla_flags())


class Gpu(Accelerator):
    kind = "gpu"
    _coordinator_port = ""

    def agree(self, placement: Placement, store: dist.Store) -> None:
        """XLA's coordinator has one default port, which a second job on the host would find taken."""
        if placement.world_size > 1:
            if placement.rank == 0:
                store.set("coordinator", os.environ.get("XLA_COORDINATOR_PORT") or str(free_port()))
            self._coordinator_port = store.get("coordinator").decode()

    def start_client(self, placement: Placement) -> None:
        path = str(cuda_plugin.library())
        plugin = _Plugin(path, placement, hardware.own_gpu(placement.local_rank, placement.local_world_size))
        _flags.keep()
        cuda_plugin.load_nvidia_libraries()
        # torch_xla aborts on a platform named `cuda`, and runs one of any name that it does not know.
        pjrt_table.rename_platform(path, "gpu")
        plugins.use_dynamic_plugins()
        plugins.register_plugin("GPU", plugin)
        xr.set_device_type("GPU")
        # torch_xla finds the coordinator through torchrun's variables, whatever launched this process.
        with Changes() as changes:
            changes.environ(**placement.as_environment(), XLA_COORDINATOR_PORT=self._coordinator_port)
            lazy.start()

    def hint(self) -> str:
        return "Check that nvidia-smi lists a free GPU and a driver for CUDA 12, or use device=cpu."
