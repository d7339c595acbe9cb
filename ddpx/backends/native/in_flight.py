"""Keep the deadline of collectives that run on a GPU, where the thread that launched them cannot."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ddpx.errors import DDPXError
from ddpx.membership.waiting import POLL_SECONDS, Wait


@dataclass(eq=False)
class InFlight:
    wait: Wait
    # Replaced as the call moves on: it is being launched, NCCL has it, the current stream waits for it.
    is_done: Callable[[], bool] = lambda: False
    since: float = field(default_factory=time.monotonic)


class Watchdog:
    """A thread waits for each call in turn, as for one on the host, and fails the job for the same causes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: collections.deque[InFlight] = collections.deque()
        self._thread = threading.Thread(target=self._watch, name="ddpx-nccl-watchdog", daemon=True)

    def add(self, wait: Wait) -> InFlight:
        self._calls.append(call := InFlight(wait))
        if self._thread.ident is None:
            self._thread.start()
        return call

    def oldest_since(self) -> float | None:
        try:
            return self._calls[0].since
        except IndexError:
            return None

    def _watch(self) -> None:
        # CUDA would otherwise give this thread a context on the first GPU.
        torch.get_device_module(self._device).set_device(self._device)
        while True:
            while self._calls:
                with contextlib.suppress(
                    DDPXError
                ):  # The job has the error now, and ends a rank that is stuck.
                    self._calls[0].wait.until(self._poll)
                while not self._poll():
                    pass
                self._calls.popleft()
            time.sleep(POLL_SECONDS)

    def _poll(self) -> bool:
        try:
            if self._calls[0].is_done():
                return True
        except RuntimeError:  # Such as a device-side assert. The main thread meets it too, with its stack.
            return True
        time.sleep(POLL_SECONDS)
        return False
