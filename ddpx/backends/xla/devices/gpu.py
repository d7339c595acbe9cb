"""An NVIDIA GPU, through OpenXLA's CUDA plugin: torch_xla has no CUDA client of its own any more."""

from typing import Any

import torch_xla.runtime as xr
from torch_xla.experimental import plugins

from ddpx.backends.xla.devices.accelerator import Accelerator
from ddpx.backends.xla.runtime import cuda_plugin, key_values, lazy, pjrt_table
from ddpx.collectives.job import Job
from ddpx.host import hardware
from ddpx.membership import identity
from ddpx.membership.identity import RankInfo
from ddpx.patches import Changes, Span, patch


class _Plugin(plugins.DevicePlugin):
    def __init__(self, path: str, rank_info: RankInfo, index: int) -> None:
        super().__init__()
        self._path, self._placement, self._index = path, rank_info, index
        self._memory_share = cuda_plugin.memory_share()

    def library_path(self) -> str:
        return self._path

    def client_create_options(self) -> dict[str, Any]:
        return {
            "platform_name": "gpu",
            "visible_devices": [self._index],
            "memory_fraction": self._memory_share,
            # To the plugin, each process is a node.
            "node_id": self._placement.rank,
            "num_nodes": self._placement.world_size,
        }

    def requires_xla_coordinator(self) -> bool:
        return False


@patch(
    "`XLA_FLAGS`, on a GPU",
    Span.PROCESS,
    "XLA reads them once. Without them it overlaps no collective, and compiles only with all ranks",
)
def _flags(changes: Changes) -> None:
    changes.environ(XLA_FLAGS=cuda_plugin.xla_flags())


class Gpu(Accelerator):
    kind = "gpu"

    def plugin(self) -> str:
        return str(cuda_plugin.library())

    def start_client(self, job: Job) -> None:
        path, here = self.plugin(), job.rank_info
        index = hardware.own_gpu(here.local_rank, here.local_world_size, identity.may_be_confined())
        _flags.keep()
        cuda_plugin.load_nvidia_libraries()
        # torch_xla aborts on a platform named `cuda`, and runs one of any name that it does not know.
        pjrt_table.rename_platform(path, "gpu")
        pjrt_table.pad_launch_options(path)
        plugins.use_dynamic_plugins()
        plugins.register_plugin("GPU", _Plugin(path, here, index))
        xr.set_device_type("GPU")
        if here.world_size > 1:
            key_values.serve(path, job.meeting.store, job.reason_to_give_up)
            self.calls_back = True  # A group's first collective asks for NCCL's id.
        lazy.start()

    def hint(self) -> str:
        return (
            f"Check that nvidia-smi lists a free GPU and a driver for CUDA {cuda_plugin.cuda_version()}, "
            "or use device=cpu."
        )
