"""The back end that calls a step as it is, on the CPU or on CUDA."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpx.backend import Backend, Call, Step
from ddpx.backends.native.gloo import BackgroundTransport
from ddpx.backends.native.nccl import NcclTransport
from ddpx.collectives.job import Job
from ddpx.errors import DDPXError
from ddpx.host import hardware, threads, watchdog
from ddpx.membership import identity
from ddpx.membership.identity import RankInfo
from ddpx.patches import Changes
from ddpx.transport import Transport


class EagerBackend(Backend):
    name = "eager"
    fuses_updates = True

    def __init__(self, kind: str) -> None:
        self.kind, self._is_cuda = kind, kind == "gpu"
        self.device = torch.device("cuda" if self._is_cuda else "cpu")
        self._nccl: NcclTransport | None = None

    def start(self, job: Job) -> Transport:
        if not self._is_cuda:
            return BackgroundTransport(self, job.channel)
        if not torch.cuda.is_available():
            raise DDPXError(
                f"This host has a GPU, but torch {torch.__version__} cannot use it. "
                "Check the driver with nvidia-smi, or use device=cpu."
            )
        here = job.rank_info
        index = hardware.own_gpu(here.local_rank, here.local_world_size, identity.may_be_confined())
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self._nccl = NcclTransport(job, self.device)
        return self._nccl

    def prepare_run(self, run: Changes, rank_info: RankInfo, **options: Any) -> None:
        run.enter_context(threads.shared_cores.applied(rank_info.local_world_size))
        if self._nccl is not None and rank_info.world_size > 1:
            run.enter_context(watchdog.exit_on_interrupt.applied(self._nccl.blocked_since))

    def runner(self, step: Step) -> Callable[[Call], Any]:
        return Call.run

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A blocking copy would wait for the GPU at each update. CUDA reads pageable memory at once."""
        return [
            tensor.detach().to(self.device, non_blocking=self._is_cuda and not tensor.is_pinned())
            for tensor in tensors
        ]

    def wait(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize(self.device)

    def random_state(self) -> dict[str, Any]:
        return {"cuda": torch.cuda.get_rng_state(self.device)} if self._is_cuda else {}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        if self._is_cuda and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self.device)

    def memory(self) -> dict[str, Any]:
        if not self._is_cuda:
            return hardware.process_memory()
        return {
            "bytes_used": torch.cuda.memory_allocated(self.device),
            "peak_bytes_used": torch.cuda.max_memory_allocated(self.device),
        }

    def profiling(self, folder: Path) -> contextlib.AbstractContextManager[Any]:
        return torch.profiler.profile(on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder)))
