"""The card and the cores that a run may use. Finding them starts no CUDA context."""

import os
import platform
import subprocess
from dataclasses import dataclass

import lightning
import torch

from ddpx.errors import DDPXError
from ddpx.host import hardware

# What a process's CUDA context and libraries take, beside its tensors.
_CONTEXT_GIGABYTES = 0.8
_USABLE_SHARE = 0.95


@dataclass(frozen=True, kw_only=True)
class Host:
    kind: str  # "gpu", or "cpu" in a rehearsal.
    name: str
    cores: int
    total_gigabytes: float = 0
    free_gigabytes: float = 0
    card: str = ""  # Its entry in CUDA_VISIBLE_DEVICES.

    @property
    def is_rehearsal(self) -> bool:
        return self.kind == "cpu"

    def gigabytes(self, of_tensors: float, processes: int = 1) -> float:
        """How much of the card to set aside for a task."""
        return 0 if self.is_rehearsal else processes * (of_tensors + _CONTEXT_GIGABYTES)

    def environment(self, of_tensors: float) -> dict[str, str]:
        """For one process among many on the card. XLA would take most of its memory at the start."""
        if self.is_rehearsal:
            return {}
        share = min(of_tensors / self.total_gigabytes, _USABLE_SHARE)
        return {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{share:.3f}"}

    def heading(self) -> str:
        versions = f"Python {platform.python_version()}, torch {torch.__version__}"
        versions += f" and Lightning {lightning.__version__}"
        if self.is_rehearsal:
            return f"**A rehearsal at a tiny size on a CPU, with {versions}. It says nothing of a GPU.**"
        return f"One {self.name} ({self.total_gigabytes:.0f} GiB) and {self.cores} cores, with {versions}."


def find(is_rehearsal: bool) -> Host:
    cores = len(os.sched_getaffinity(0))
    if is_rehearsal:
        return Host(kind="cpu", name="CPU (rehearsal)", cores=cores)
    if not hardware.gpus():
        raise DDPXError("This host has no GPU. To run everything at a tiny size on its CPU, add --rehearse.")
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=name,memory.total,memory.free"]
    try:
        answer = subprocess.check_output([*query, "--format=csv,noheader,nounits"], text=True, timeout=30)
        name, total, free = answer.strip().rsplit(",", 2)
        sizes = {"total_gigabytes": int(total) / 1024, "free_gigabytes": _USABLE_SHARE * int(free) / 1024}
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        raise DDPXError(f"nvidia-smi did not give the name and memory of GPU {card}: {error}") from error
    return Host(kind="gpu", name=name, cores=cores, card=card, **sizes)
