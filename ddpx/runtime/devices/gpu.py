"""An NVIDIA GPU, through OpenXLA's CUDA plugin: torch_xla has no CUDA client of its own any more."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
import torch_xla.runtime as xr
from torch_xla.experimental import plugins

from ddpx.errors import DDPXError
from ddpx.runtime import cuda_plugin, hardware, pjrt_table, xla
from ddpx.runtime.devices.accelerator import Accelerator
from ddpx.runtime.placement import Placement, free_port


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
        plugin = _Plugin(path, placement, _own_gpu(placement))
        os.environ["XLA_FLAGS"] = cuda_plugin.xla_flags()
        cuda_plugin.load_nvidia_libraries()
        # torch_xla aborts on a platform named `cuda`, and runs one of any name that it does not know.
        pjrt_table.rename_platform(path, "gpu")
        plugins.use_dynamic_plugins()
        plugins.register_plugin("GPU", plugin)
        xr.set_device_type("GPU")
        # torch_xla finds the coordinator through torchrun's variables, whatever launched this process.
        with _environment(placement.as_environment() | {"XLA_COORDINATOR_PORT": self._coordinator_port}):
            xla.start()

    def hint(self) -> str:
        return "Check that nvidia-smi lists a free GPU and a driver for CUDA 12, or use device=cpu."


def _own_gpu(placement: Placement) -> int:
    present = hardware.gpus()
    if present == 1 and "CUDA_VISIBLE_DEVICES" in os.environ:  # A scheduler gave each process its own.
        return 0
    if placement.local_world_size > present:
        raise DDPXError(f"This host runs {placement.local_world_size} ranks, but has {present} GPU(s).")
    return placement.local_rank


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
