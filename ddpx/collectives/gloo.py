"""The transports that gloo carries: at once on the host, or as a node of a CPU graph."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ddpx.collectives.channel import Channel
from ddpx.collectives.transport import Members, Transport
from ddpx.errors import DDPXError
from ddpx.runtime import trace, xla
from ddpx.runtime.host_call import host_call

ChannelOf = Callable[[tuple[int, ...]], Channel]


class _ChannelTransport(Transport):
    def __init__(self, channel_of: ChannelOf) -> None:
        self._channel_of = channel_of

    @abstractmethod
    def _run(
        self,
        method: str,
        label: str,
        members: Members,
        tensor: torch.Tensor,
        shape: Sequence[int],
        *options: Any,
    ) -> torch.Tensor:
        """Call the channel's `method` with `tensor` and a result of `shape`."""

    def all_reduce(self, label: str, members: Members, tensor: torch.Tensor, op: str) -> torch.Tensor:
        return self._run("all_reduce", label, members, tensor, tensor.shape, op)

    def broadcast(self, label: str, members: Members, tensor: torch.Tensor, source: int) -> torch.Tensor:
        return self._run("broadcast", label, members, tensor, tensor.shape, source)

    def all_gather(self, label: str, members: Members, tensor: torch.Tensor) -> torch.Tensor:
        return self._run("all_gather", label, members, tensor, (len(members.ranks), *tensor.shape))

    def reduce_scatter(self, label: str, members: Members, tensor: torch.Tensor, op: str) -> torch.Tensor:
        return self._run("reduce_scatter", label, members, tensor, tensor.shape[1:], op)

    def all_to_all(
        self, label: str, members: Members, tensor: torch.Tensor, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        return self._run("all_to_all", label, members, tensor, (sum(received),), sent, received)


class HostTransport(_ChannelTransport):
    """Runs at once. An XLA tensor is read and its result uploaded, so no shape costs a compile."""

    def _run(
        self,
        method: str,
        label: str,
        members: Members,
        tensor: torch.Tensor,
        shape: Sequence[int],
        *options: Any,
    ) -> torch.Tensor:
        (values,) = xla.download([tensor])
        result = torch.empty(shape, dtype=values.dtype, device="cpu")
        getattr(self._channel_of(members.ranks), method)(label, values.contiguous(), result, *options)
        return xla.upload([result])[0] if xla.on_device(tensor) else result


class GraphTransport(_ChannelTransport):
    """Runs on an XLA thread, on the graph's own buffers.

    XLA would reorder independent calls, and drop one whose result is unused. So each call takes a
    token from the one before, across graphs too. The token counts the calls, which exposes a rerun.
    """

    def __init__(self, channel_of: ChannelOf, on_failure: Callable[[str], None]) -> None:
        super().__init__(channel_of)
        self.state = {"token": xla.upload([torch.zeros(1, dtype=torch.int64)])[0]}
        self.failure: str | None = None
        self.failure_was_raised = False
        self._on_failure = on_failure
        self._calls_run = 0

    def has_unlaunched(self) -> bool:
        return self.failure is None and xla.pending([self.state["token"]])[0]

    def drain(self) -> None:
        xla.wait_for_device()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            self.failure_was_raised = True
            raise DDPXError(self.failure) from None

    def _run(
        self,
        method: str,
        label: str,
        members: Members,
        tensor: torch.Tensor,
        shape: Sequence[int],
        *options: Any,
    ) -> torch.Tensor:
        call = getattr(self._channel_of(members.ranks), method)

        def run(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
            try:
                if int(inputs[1]) != self._calls_run:
                    raise DDPXError(f"{label} was run twice, because part of its graph was launched early.")
                call(label, inputs[0], outputs[0], *options)
            except BaseException as error:
                self.failure = self.failure or str(error)
                self._on_failure(self.failure)
                raise
            self._calls_run += 1
            outputs[1].fill_(self._calls_run)

        trace.state(self.state, "token")
        result, self.state["token"] = host_call(
            f"{label} among {members.ranks} {options}",
            run,
            [tensor.detach(), self.state["token"]],
            [(shape, tensor.dtype), ((1,), torch.int64)],
            side_effect=True,
        )
        return result
