"""Accelerators that stand for ddpx's devices. Lightning's own accept only its own strategies."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.accelerators.cpu import get_cpu_stats

from ddpx.backends import registry
from ddpx.errors import DDPXError
from ddpx.host import hardware
from ddpx.membership import identity


def _indexes(devices: Any) -> list[int] | None:
    """The indexes in a list such as `[0, 1]` or `"0,1"`, if it names each device once."""
    if isinstance(devices, str):
        devices = [part for part in devices.split(",") if part.strip()] if "," in devices else None
    parts = [str(part).strip() for part in devices] if isinstance(devices, Sequence) else []
    return list(map(int, parts)) if all(map(str.isdigit, parts)) and len(set(parts)) == len(parts) else None


class DDPXAccelerator(Accelerator):
    kind: str
    backend = "xla"

    def setup_device(self, device: torch.device) -> None:
        pass

    def teardown(self) -> None:
        pass

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return registry.create(self.backend, self.kind).memory()

    @classmethod
    def name(cls) -> str:  # type: ignore[override]
        return cls.kind

    @staticmethod
    def is_available() -> bool:
        return True

    @classmethod
    def auto_device_count(cls) -> int:  # type: ignore[override]
        return identity.local_world_size() or hardware.device_count(cls.kind)

    @classmethod
    def parse_devices(cls, devices: Any) -> int:  # type: ignore[override]
        text = str(devices).strip()
        if indexes := _indexes(devices):
            if cls.kind != "cpu" and indexes != list(range(len(indexes))):
                variable = "CUDA_VISIBLE_DEVICES" if cls.kind == "gpu" else "TPU_VISIBLE_CHIPS"
                raise DDPXError(
                    f"devices={devices!r}: ddpx takes this host's devices in order. "
                    f"Set {variable}={','.join(map(str, indexes))}, and pass devices={len(indexes)}."
                )
            text = str(len(indexes))
        count = hardware.device_count(cls.kind) if text == "-1" else int(text) if text.isdigit() else 0
        if count < 1:
            raise DDPXError(
                f"devices={devices!r}: ddpx takes a number of replicas on each host, their indexes or 'auto'."
            )
        if not hardware.has_room(cls.kind, count, identity.may_be_confined()):
            present = hardware.device_count(cls.kind)
            raise DDPXError(f"devices={count}, but this host has {present} of kind {cls.kind}.")
        return count

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        """Lightning asks the class, which knows no back end. The strategy corrects the type."""
        return [torch.device("cpu")] * devices


class CpuAccelerator(DDPXAccelerator):
    kind = "cpu"

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        """Adds Lightning's CPU statistics if psutil, which they need, is installed."""
        has_psutil = importlib.util.find_spec("psutil") is not None
        return super().get_device_stats(device) | (get_cpu_stats() if has_psutil else {})


class TpuAccelerator(DDPXAccelerator):
    kind = "tpu"


class GpuAccelerator(DDPXAccelerator):
    kind = "gpu"


def accelerator_for(requested: str | Accelerator, backend: str) -> DDPXAccelerator:
    name = requested if isinstance(requested, str) else requested.name()
    backend, kind = registry.choose(backend, {"cuda": "gpu", "xla": "tpu"}.get(name, name))
    kinds = {"cpu": CpuAccelerator, "tpu": TpuAccelerator, "gpu": GpuAccelerator}
    accelerator = requested if isinstance(requested, DDPXAccelerator) else kinds[kind]()
    accelerator.backend = backend
    return accelerator
