"""Start the one XLA device that this process drives."""

import importlib

import torch

from ddpx.errors import DDPXError
from ddpx.runtime import autocast_regions, corrections, generator, modules, torch_device, xla
from ddpx.runtime.devices.base import Device
from ddpx.runtime.placement import Placement

_started: Device | None = None


def describe(kind: str) -> Device:
    """The device of this kind, not started."""
    return getattr(importlib.import_module(f"{__name__}.{kind}"), kind.capitalize())()


def start(device: Device, placement: Placement) -> Device:
    global _started
    if _started is None:
        device.start(placement)
        xla.device()
        corrections.install()
        device.use_host_kernels(True)
        xla.keep_scalars_out_of_graphs()
        xla.wrap_every_compiled_step(autocast_regions.for_any_device)
        modules.install()
        generator.install()
        torch_device.install(placement)
        _started = device
    elif _started.kind != device.kind:
        raise DDPXError(
            f"This process already runs XLA on {_started.kind}, and cannot move to {device.kind}."
        )
    # Autograd counts its device threads once. After any backward pass on the CPU it has none for XLA.
    torch.autograd.set_multithreading_enabled(False)
    return _started
