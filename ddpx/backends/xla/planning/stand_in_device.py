"""The device of a plan."""

from ddpx.backends.xla.devices.cpu import Cpu
from ddpx.backends.xla.runtime import lazy, stand_in
from ddpx.collectives.job import Job


class StandInDevice(Cpu):
    """Traces on a CPU client what an accelerator would: XLA's own collectives, and no host kernels."""

    has_collectives = True
    has_host_kernels = runs_graphs = False

    def __init__(self, platform: str) -> None:
        self._platform = platform

    def start(self, job: Job) -> None:
        super().start(job)
        if self._platform == "tpu":  # torch_xla lowers alike for every other platform.
            stand_in.choose("tpu")
        lazy.follow_matmul_precision()

    def route_compiles(self) -> None:
        """A plan compiles no step on this client, so it needs no cache."""
