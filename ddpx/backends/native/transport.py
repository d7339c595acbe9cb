"""The base of the eager transports. A recorded step has each of their calls as a host call."""

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor

from ddpx import trace
from ddpx.transport import Collective, Transport

__replay_scope__ = "trusted"


def _finish(wait: Callable[[], Tensor], sent: Tensor) -> Tensor:
    """It takes `sent` so that a replay keeps that memory until the call has ended."""
    return wait()


class EagerTransport(Transport):
    @abstractmethod
    def _begin(self, call: Collective, tensor: Tensor) -> Callable[[], Tensor]: ...

    def _run(self, call: Collective, tensor: Tensor) -> Tensor:
        return self._begin(call, tensor)()

    def run(self, call: Collective, tensor: Tensor) -> Tensor:
        return trace.host_call(self._run, call, tensor, writes=[tensor] if call.may_overwrite else [])

    def begin(self, call: Collective, tensor: Tensor) -> Callable[[], Tensor]:
        writes = [tensor] if call.may_overwrite else []
        wait = trace.host_call(self._begin, call, tensor, writes=writes)
        return lambda: trace.host_call(_finish, wait, tensor, writes=writes)
