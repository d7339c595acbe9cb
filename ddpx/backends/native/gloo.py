"""The transport of eager CPU ranks: the host's, with a thread for the calls that overlap other work."""

import concurrent.futures
from collections.abc import Callable

import torch

from ddpx.backend import Backend
from ddpx.backends.native.transport import EagerTransport
from ddpx.collectives.channel import Channel
from ddpx.collectives.host import HostTransport
from ddpx.transport import Collective


class BackgroundTransport(EagerTransport):
    """One thread, and any other call waits for it, so the channels see the order of the program."""

    def __init__(self, backend: Backend, channel_of: Callable[[tuple[int, ...]], Channel]) -> None:
        self._host, self._channel_of = HostTransport(backend, channel_of), channel_of
        self._worker: concurrent.futures.ThreadPoolExecutor | None = None
        self._last: concurrent.futures.Future[torch.Tensor] | None = None

    def _run(self, call: Collective, tensor: torch.Tensor) -> torch.Tensor:
        self.drain()
        return self._host.run(call, tensor)

    def _begin(self, call: Collective, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        # Connecting silences the whole process's output for as long as it takes.
        if not self._channel_of(call.members.ranks).is_connected:
            result = self._run(call, tensor)
            return lambda: result
        self._worker = self._worker or concurrent.futures.ThreadPoolExecutor(1, "ddpx-collectives")
        self._last = self._worker.submit(self._run_after, self._last, call, tensor)
        return self._last.result

    def drain(self) -> None:
        if self._last is not None:
            concurrent.futures.wait([self._last])
            last, self._last = self._last, None
            last.result()

    def _run_after(
        self, earlier: concurrent.futures.Future[torch.Tensor] | None, call: Collective, tensor: torch.Tensor
    ) -> torch.Tensor:
        if earlier is not None:
            earlier.result()  # After a failure, the ranks are no longer at the same call.
        return self._host.run(call, tensor)
