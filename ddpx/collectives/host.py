"""The transport that is always there: gloo, at once, on the host's memory."""

from collections.abc import Callable

import torch

from ddpx.backend import Backend
from ddpx.collectives.channel import Channel
from ddpx.transport import Collective, Transport, dense


class HostTransport(Transport):
    """A device's tensor is read and its result uploaded, so no shape costs a compile."""

    def __init__(self, backend: Backend, channel_of: Callable[[tuple[int, ...]], Channel]) -> None:
        self._backend, self._channel_of = backend, channel_of

    def run(self, call: Collective, tensor: torch.Tensor) -> torch.Tensor:
        (values,) = self._backend.read([tensor])
        result = values if call.may_overwrite else torch.empty(call.shape, dtype=values.dtype, device="cpu")
        self._channel_of(call.members.ranks).run(call, dense(values), result)
        return result if tensor.is_cpu else self._backend.upload([result])[0]
