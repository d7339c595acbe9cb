"""Accelerators that stand for an XLA device of each kind. Lightning's own accept only its own strategies."""

import os
import warnings
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator

from ddpx.errors import DDPXError
from ddpx.runtime import hardware


class DDPXAccelerator(Accelerator):
    kind: str

    def setup_device(self, device: torch.device) -> None:
        pass

    def teardown(self) -> None:
        pass

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        from ddpx.runtime import devices

        return dict(devices.describe(self.kind).memory_stats())

    @classmethod
    def name(cls) -> str:  # type: ignore[override]
        return cls.kind

    @staticmethod
    def is_available() -> bool:
        return True

    @classmethod
    def auto_device_count(cls) -> int:  # type: ignore[override]
        return int(os.environ.get("LOCAL_WORLD_SIZE") or hardware.device_count(cls.kind))

    @classmethod
    def parse_devices(cls, devices: Any) -> int:  # type: ignore[override]
        text = str(devices).strip()
        count = hardware.device_count(cls.kind) if text == "-1" else int(text) if text.isdigit() else 0
        if count < 1:
            raise DDPXError(f"devices={devices!r}: ddpx takes a number of replicas on each host, or 'auto'.")
        if cls.kind != "cpu" and count > (present := hardware.device_count(cls.kind)):
            raise DDPXError(f"devices={count}, but this host has {present} of kind {cls.kind}.")
        return count

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("xla", index) for index in range(devices)]


class CpuAccelerator(DDPXAccelerator):
    kind = "cpu"


class TpuAccelerator(DDPXAccelerator):
    kind = "tpu"


class GpuAccelerator(DDPXAccelerator):
    kind = "gpu"


def accelerator_for(requested: str | Accelerator) -> DDPXAccelerator:
    if isinstance(requested, DDPXAccelerator):
        return requested
    name = requested if isinstance(requested, str) else requested.name()
    kind = hardware.choose_device({"cuda": "gpu", "xla": "tpu"}.get(name, name))
    if kind != "cpu":  # Lightning knows only its own accelerators.
        warnings.filterwarnings("ignore", f"{kind.upper()} available but not used")
    return {"cpu": CpuAccelerator, "tpu": TpuAccelerator, "gpu": GpuAccelerator}[kind]()
