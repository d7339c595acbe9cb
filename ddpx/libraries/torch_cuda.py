"""`torch.cuda`, on a host that has none."""

from typing import Any

import torch

from ddpx.errors import DDPXError
from ddpx.host.frames import users_line
from ddpx.patches import Changes, Span, patch


class NoCudaError(DDPXError, AssertionError):
    """A CPU build of torch raises `AssertionError` here, and some code probes for CUDA by catching that."""


@patch("Starting CUDA where there is none", Span.RUN, "torch's error would blame the driver")
def naming_the_line(changes: Changes) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise NoCudaError(
            f"{users_line()} needs CUDA, which this host lacks. Make tensors with "
            "torch.tensor(..., device=self.device) or x.to(self.device), time with time.perf_counter(), "
            "and put CUDA's streams, events and memory calls under `if torch.cuda.is_available()`."
        )

    changes.set(torch.cuda, "_lazy_init", refuse)
    changes.set(torch.cuda.Stream, "__new__", refuse)
