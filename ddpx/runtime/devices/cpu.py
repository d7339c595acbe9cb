"""XLA's CPU client: one device a process, and no collectives of its own between processes."""

import os
import resource
from pathlib import Path

import torch_xla.runtime as xr

from ddpx.runtime import cpu_kernels, cpu_threads, xla
from ddpx.runtime.cpu_kernels import team
from ddpx.runtime.devices.base import Device
from ddpx.runtime.placement import Placement


class Cpu(Device):
    kind = "cpu"
    has_collectives = False
    queues_steps = False
    loads_compile_cache = False

    def start(self, placement: Placement) -> None:
        xr.set_device_type("CPU")
        if not xla.is_started():
            cpu_threads.share_cores(placement.local_rank, placement.local_world_size)

    def use_host_kernels(self, enabled: bool) -> None:
        if enabled:
            cpu_kernels.enable()
        else:
            cpu_kernels.disable()

    def before_step(self) -> None:
        team.make_way()

    def memory_stats(self) -> dict[str, int]:
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "bytes_used": resident_pages * os.sysconf("SC_PAGE_SIZE"),
            "peak_bytes_used": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
