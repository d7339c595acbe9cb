"""Start the one XLA device that this process drives."""

import importlib

from ddpx.backends.xla.devices.base import Device
from ddpx.collectives.job import Job
from ddpx.errors import DDPXError

_started: Device | None = None


def describe(kind: str) -> Device:
    """The device of this kind, not started."""
    return getattr(importlib.import_module(f"{__name__}.{kind}"), kind.capitalize())()


def start(device: Device, job: Job) -> Device:
    """Return the device that runs, which may have started earlier."""
    global _started
    if _started is None:
        device.start(job)
        _started = device
    elif _started.kind != device.kind:
        raise DDPXError(
            f"This process already runs XLA on {_started.kind}, and cannot move to {device.kind}."
        )
    return _started
