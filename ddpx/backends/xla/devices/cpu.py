"""XLA's CPU client: one device a process, and no collectives of its own between processes."""

import os

import torch_xla.runtime as xr

from ddpx.backends.xla.cpu_kernels import team
from ddpx.backends.xla.devices.base import Device
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.caching import cpu_entry
from ddpx.collectives.job import Job
from ddpx.host import hardware, heap, threads
from ddpx.patches import Changes, Span, patch

_XLA_FLAGS = {
    # Without it a traced step copies most parameters and optimizer state before it updates them.
    "xla_cpu_copy_insertion_use_region_analysis": "true",
    # With it, ReLU, clamp and max turn a NaN into a number.
    "xla_cpu_enable_fast_min_max": "false",
    # Unrolling is half of the time to compile, and these loops wait for memory anyway.
    "xla_backend_extra_options": "xla_cpu_disable_loop_unrolling",
    # The CPU kernels use barriers to keep fusion from repeating work, and this would remove them before.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
# OpenMP's second thread spins between kernels, so XLA's would have to share its core.
_ON_TWO_CORES = {"xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner"}


@patch(
    "Settings of XLA's CPU client, and of `malloc`",
    Span.PROCESS,
    "The client starts once. It frees a step's scratch memory after each run, and glibc would unmap it",
)
def client_settings(changes: Changes, cores: int) -> None:
    changes.environ(PJRT_NPROC=str(cores))
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not given or given.startswith("-"):  # Otherwise it names a file of flags.
        flags = _XLA_FLAGS | (_ON_TWO_CORES if cores == 2 else {})
        added = [f"--{name}={value}" for name, value in flags.items() if name not in given]
        changes.environ(XLA_FLAGS=" ".join([given, *added]).strip())
    heap.keep_freed_memory(changes)


class Cpu(Device):
    kind = "cpu"
    has_collectives = False
    has_host_kernels = True
    queues_steps = False

    def start(self, job: Job) -> None:
        xr.set_device_type("CPU")
        if not lazy.is_started():
            client_settings.keep(threads.threads_per_rank(job.rank_info.local_world_size))

    def route_compiles(self) -> None:
        cpu_entry.route()

    def before_step(self) -> None:
        team.drain()

    def memory_stats(self) -> dict[str, int]:
        return hardware.process_memory()
