"""Share a host's cores among its replicas. They are not pinned, as data workers would inherit that."""

import os
import sys

import torch

from ddpx.patches import Changes, Span, patch


def threads_per_rank(replicas: int) -> int:
    """An equal share of the cores that this process may run on, or `OMP_NUM_THREADS` if that is set."""
    threads = torch.get_num_threads()
    if os.environ.get("OMP_NUM_THREADS"):
        return threads
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(threads, cores // replicas))


@patch("torch's number of threads", Span.RUN, "Each replica on a host would otherwise use all of its cores")
def shared_cores(changes: Changes, replicas: int) -> None:
    changes.callback(torch.set_num_threads, torch.get_num_threads())
    # XLA's threads take their own limits from this call when they first run an ATen kernel.
    torch.set_num_threads(threads_per_rank(replicas))
