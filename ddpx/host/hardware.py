"""What this host has, found without touching the network, and as a rule without importing torch."""

import importlib.util
import os
import resource
import sys
from pathlib import Path

from ddpx.errors import DDPXError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_DEVICE_FILES = Path("/dev")
# One process a chip would drive two XLA devices on these.
_TWO_DEVICE_TPUS = {"0x0027": "TPU v2 or v3", "0x0076": "TPU7x"}
_TPU_MODELS = {"0x0056", "0x005e", "0x0062", "0x0063", "0x006f", *_TWO_DEVICE_TPUS}
_GPU_DESCRIPTIONS = Path("/proc/driver/nvidia/gpus")
_PEAK_TERAFLOPS = {
    **{"0x005e": 275, "0x0063": 197, "0x0062": 459, "0x006f": 918},  # TPU v4, v5e, v5p and v6e.
    **{"NVIDIA A100": 312, "NVIDIA H100 80GB HBM3": 989, "NVIDIA H100 PCIe": 756, "NVIDIA H200\n": 989},
}


def _tpu_models() -> list[str]:
    vendors = [path for path in _PCI_DEVICES.glob("*/vendor") if path.read_text().strip() == _GOOGLE]
    models = [(vendor.parent / "device").read_text().strip() for vendor in vendors]
    return [model for model in models if model in _TPU_MODELS]


def tpu_chips() -> int:
    """Count TPU chips on the PCI bus, as torch_xla does."""
    return len(_tpu_models())


def has_libtpu() -> bool:
    """torch_xla and jax both take a library that TPU_LIBRARY_PATH names before the package."""
    return bool(os.environ.get("TPU_LIBRARY_PATH") or importlib.util.find_spec("libtpu"))


def _gpus_that_torch_sees() -> int:
    """WSL2 and ROCm have one device file for all GPUs. Without one, torch is not worth its import."""
    has_driver = any((_DEVICE_FILES / name).exists() for name in ("dxg", "kfd"))
    if not sys.modules.get("torch") and not (has_driver and importlib.util.find_spec("torch")):
        return 0
    import torch

    return torch.cuda.device_count()


def gpus() -> int:
    """Count the GPUs that this process may use."""
    present = len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))
    if not present:
        return _gpus_that_torch_sees()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    return min(present, len([name for name in visible.split(",") if name.strip() not in ("", "-1")]))


def device_count(kind: str) -> int:
    """How many replicas this host runs when the user does not say."""
    return {"tpu": tpu_chips, "gpu": gpus}[kind]() if kind != "cpu" else 1


def choose_device(requested: str) -> str:
    """Turn `auto`, `cpu`, `tpu` or `gpu` into a kind of device that this host has, or say why not."""
    if requested not in ("auto", "cpu", "tpu", "gpu"):
        raise DDPXError(f"device={requested!r} is not one of auto, cpu, tpu, gpu.")
    kind = requested
    if requested == "auto":
        kind = "tpu" if tpu_chips() else "gpu" if gpus() else "cpu"
    if kind == "cpu":
        return kind
    if not device_count(kind):
        raise DDPXError(f"device={kind} was asked for, but this host has no {kind.upper()}. Use device=cpu.")
    if kind == "tpu" and (name := _TWO_DEVICE_TPUS.get(_tpu_models()[0])):
        raise DDPXError(
            f"This host has a {name}, with two XLA devices on each chip. ddpx supports v4, v5e, v5p and v6e."
        )
    return kind


def has_room(kind: str, ranks: int, were_launched: bool) -> bool:
    """Whether a host's ranks each have a device. A scheduler may show each task only its own GPU."""
    return kind == "cpu" or ranks <= device_count(kind) or (kind == "gpu" and were_launched and gpus() == 1)


def own_gpu(local_rank: int, local_world_size: int, may_be_confined: bool) -> int:
    if not has_room("gpu", local_world_size, may_be_confined):
        raise DDPXError(f"This host runs {local_world_size} ranks, but has {gpus()} GPU(s).")
    return 0 if gpus() == 1 else local_rank


def peak_flops(kind: str) -> float | None:
    """One device's peak in dense bfloat16, by its maker's figure, or None if it is not listed."""
    names = []
    if kind == "tpu":
        names = _tpu_models()
    elif kind == "gpu":
        names = [path.read_text() for path in _GPU_DESCRIPTIONS.glob("*/information")]
    found = set(map(peak_flops_of, names))
    return found.pop() if len(found) == 1 else None


def peak_flops_of(name: str) -> float | None:
    return next((rate * 1e12 for key, rate in _PEAK_TERAFLOPS.items() if key in f"{name}\n"), None)


def processor() -> str:
    """The model and the instructions that code compiled here may rely on."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return "\n".join(line for line in first.splitlines() if line.startswith(("model name", "flags")))


def process_memory() -> dict[str, int]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "linux":
        return {"peak_bytes_used": peak}
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {"bytes_used": resident_pages * os.sysconf("SC_PAGE_SIZE"), "peak_bytes_used": peak * 1024}
