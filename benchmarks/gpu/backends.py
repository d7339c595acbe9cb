"""ddpx's back ends. Each entry gets every check of the GPU suite, and a contender in the benchmark."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ddpx.collectives import job


@dataclass(frozen=True)
class Backend:
    options: Mapping[str, Any]  # Of DDPXStrategy.
    compiles: bool = False

    @property
    def is_xla(self) -> bool:
        return self.options["backend"] == "xla"

    @property
    def lacks(self) -> str | None:
        """Why it cannot run in this environment."""
        is_lacking = self.is_xla and importlib.util.find_spec("torch_xla") is None
        return "torch_xla is not installed" if is_lacking else None


BACKENDS = {
    "eager": Backend({"backend": "eager"}),
    "native": Backend({"backend": "native"}),
    "native-compile": Backend({"backend": "native", "compile": True}, compiles=True),
    "xla": Backend({"backend": "xla"}, compiles=True),
}


def require_kind(device: torch.device, kind: str) -> None:
    """A row names its device, so a run that ended up on another one must fail."""
    found = job.current().backend.kind if device.type == "xla" else device.type.replace("cuda", "gpu")
    if found != kind:
        raise AssertionError(f"it ran on a {found.upper()}, not on a {kind.upper()}")
