"""Set up a CPU replica's process: its share of the cores, its allocator and XLA's flags."""

import ctypes
import os

import torch

from ddpx.errors import DDPXError

_XLA_FLAGS = {
    # Without it a traced step copies most parameters and optimizer state before it updates them.
    "xla_cpu_copy_insertion_use_region_analysis": "true",
    # With it, ReLU, clamp and max turn a NaN into a number.
    "xla_cpu_enable_fast_min_max": "false",
}

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def share_cores(local_rank: int, local_world_size: int) -> None:
    """Give this replica an equal share of the cores it may run on. Call it before XLA's client starts.

    `OMP_NUM_THREADS`, if set, is the share. Replicas are not pinned, as data workers would inherit that.
    """
    if not 0 <= local_rank < local_world_size:
        raise DDPXError(f"local_rank={local_rank} is not a rank among {local_world_size} local replicas.")
    threads = torch.get_num_threads()
    if not os.environ.get("OMP_NUM_THREADS"):
        threads = max(1, min(threads, len(os.sched_getaffinity(0)) // local_world_size))
    # XLA's threads take their own limits from this call when they first run an ATen kernel.
    torch.set_num_threads(threads)
    os.environ["PJRT_NPROC"] = str(threads)
    _add_xla_flags()
    _keep_freed_memory()


def _add_xla_flags() -> None:
    given = os.environ.get("XLA_FLAGS", "")
    if given.strip() and not given.lstrip().startswith("-"):  # The name of a file of flags.
        return
    added = [f"--{name}={value}" for name, value in _XLA_FLAGS.items() if name not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def _keep_freed_memory() -> None:
    """XLA allocates a step's scratch memory anew at each run, and glibc would map and fault it in anew."""
    if "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") for name in os.environ
    ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    # Only the main arena can hold a block of over 64 MB.
    mallopt(_M_ARENA_MAX, 1)
