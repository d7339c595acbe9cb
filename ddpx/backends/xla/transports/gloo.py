"""The transport of XLA's CPU client, which has no collectives between processes: gloo, inside the graph."""

from collections.abc import Callable

import torch

from ddpx import trace
from ddpx.backends.xla.runtime import bad_values, lazy
from ddpx.backends.xla.runtime.host_call import after, host_call
from ddpx.backends.xla.runtime.reads import DeviceAccess
from ddpx.backends.xla.transports.base import GraphTransport
from ddpx.collectives.channel import Channel
from ddpx.errors import DDPXError
from ddpx.host import processes
from ddpx.transport import Collective


class GlooTransport(GraphTransport):
    """Runs on an XLA thread, on the graph's own buffers. The token counts calls, to expose a rerun."""

    def __init__(
        self,
        access: DeviceAccess,
        channel_of: Callable[[tuple[int, ...]], Channel],
        on_failure: Callable[[str], None],
    ) -> None:
        super().__init__(access, torch.zeros(1, dtype=torch.int64, device="cpu"))
        self._channel_of, self._on_failure = channel_of, on_failure
        self._failure: str | None = None
        self._failure_was_raised = False
        self._calls_run = 0

    def has_unlaunched(self) -> bool:
        return self._failure is None and super().has_unlaunched()

    def hold_back(self, anchor: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        trace.state(self.state, "token")
        (self.state["token"],) = after([anchor], [self.state["token"]])
        return super().hold_back(anchor, tensors)

    def wait_for_launched(self) -> None:
        lazy.wait_for_device()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            self._failure_was_raised = True
            raise DDPXError(self._failure) from None

    def exit_on_unreported_failure(self) -> None:
        if self._failure and not self._failure_was_raised:
            processes.exit_now(self._failure)

    def run(self, call: Collective, tensor: torch.Tensor) -> torch.Tensor:
        channel, label = self._channel_of(call.members.ranks), call.label

        def run(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
            try:
                if int(inputs[1]) != self._calls_run:
                    raise DDPXError(f"{label} was run twice, because part of its graph was launched early.")
                if (fault := bad_values.describe(inputs[2])) is not None:  # It must reach no other rank.
                    raise DDPXError(fault)
                channel.run(call, inputs[0], outputs[0])
            except BaseException as error:
                self._failure = self._failure or str(error)
                self._on_failure(self._failure)
                raise
            self._calls_run += 1
            outputs[1].fill_(self._calls_run)

        trace.state(self.state, "token")
        within = f" within {call.members.timeout} s" if call.members.timeout else ""
        result, self.state["token"] = host_call(
            f"{label} among {call.members.ranks} {call.options}{within}",
            run,
            [tensor.detach(), self.state["token"], bad_values.latest()],
            [(call.shape, tensor.dtype), ((1,), torch.int64)],
            side_effect=True,
        )
        return result
