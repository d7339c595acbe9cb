"""What XLA's transports share: each call is a node of the graph, and takes a token from the one before.

XLA would otherwise reorder independent calls, and drop one whose result is unused.
"""

import contextlib

import torch

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.reads import DeviceAccess
from ddpx.errors import DDPXError
from ddpx.host import processes
from ddpx.transport import Collective, Transport


class GraphTransport(Transport):
    def __init__(self, access: DeviceAccess, first_token: torch.Tensor) -> None:
        self._access = access
        self.state = {"token": lazy.upload([first_token])[0]}

    def takes(self, call: Collective, tensor: torch.Tensor, may_queue: bool) -> bool:
        return lazy.on_device(tensor) and (may_queue or lazy.in_compiled_step())

    def hold_back(self, anchor: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return lazy.behind_barrier([anchor, *tensors])[1:]

    def has_unlaunched(self) -> bool:
        return lazy.pending([self.state["token"]])[0]

    def raise_if_failed(self) -> None:
        """Raise the error of a collective that failed on another thread."""

    def wait_for_launched(self) -> None:
        """Return once no launched collective can still use the host's channels."""

    def exit_on_unreported_failure(self) -> None:
        pass

    def drain(self) -> None:
        if not lazy.in_compiled_step() and self.has_unlaunched():
            lazy.launch_pending()
        self.wait_for_launched()
        self._access.check_values()  # Before the other ranks go on to report or save what this one spoiled.

    def blocked_since(self) -> float | None:
        return self._access.blocked_since

    def close(self, has_failed: bool) -> None:
        # The other ranks may be waiting in a collective that this one traced and never needed.
        with contextlib.suppress(RuntimeError):
            if not has_failed and self.has_unlaunched():
                lazy.launch_pending()
        # torch_xla's own exit handler exits with code 1 on a stored error.
        self._access.raise_if_collective_failed = lambda: None
        for _ in range(2):
            with contextlib.suppress(RuntimeError):
                lazy.wait_for_device()
        self.exit_on_unreported_failure()
        if not has_failed and self._access.kernel_failure() is None:
            try:
                self._access.check_values()
            except DDPXError as error:
                processes.exit_now(str(error))
