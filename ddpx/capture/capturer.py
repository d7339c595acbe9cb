"""What a back end provides: a `Capturer`, which makes a `Capture` of a call, which gives a `Graph`."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from ddpx import trace
from ddpx.backend import Call
from ddpx.trace import Observer, Trace
from ddpx.wrapper_tensor import WrapperTensor


class Inputs(Protocol):
    """What the observer has found that a step reads. A replay gives the graph its tensors in this order."""

    def snapshots(self) -> list[Any]:
        """The state before the step of each input so far, as `Capture.before` gave it."""

    def position_of(self, tensor: Tensor) -> int:
        """The position of a tensor from before the step. One that Python never read is specialized on."""

    def position_if_read(self, snapshot: Any) -> int | None: ...

    def specialize(self, tensor: Tensor) -> None:
        """Replay with this very tensor only, and not with another that has taken its place."""

    def host_arrays(self) -> list[Any]:
        """The NumPy arrays from before the step whose bytes are guarded."""

    def fed_scalars(self) -> dict[int, Any]:
        """The dynamic scalars that entered arithmetic on the device, by position in a replay's list."""


class Graph(ABC):
    """A step's work on the device, which can run again with other inputs."""

    # Equal for two graphs that compute the same from the same inputs, and write to the same ones.
    fingerprint: Hashable

    def recognizes(self, tensors: list[Tensor]) -> bool:
        """A quick test that the inputs have the classes, devices, dtypes and shapes of accepted ones."""
        return False

    @abstractmethod
    def accepts(self, tensors: list[Tensor]) -> bool:
        """Whether the inputs, less repeats of one object, share memory as those of the capture did.

        It may raise `GuardFailure` for another difference.
        """

    @abstractmethod
    def bind(self, tensors: list[Tensor], scalars: Sequence[Any]) -> Any:
        """Gather what `run` needs. Raises `GuardFailure` for a scalar that the graph cannot take."""

    @abstractmethod
    def run(self, bound: Any) -> list[Tensor]:
        """Write to the inputs that the step wrote to, and return the outputs, which the caller owns."""

    def learn_from(self, earlier: Any) -> str | None:
        """Compare its constants with an equal graph's. Return any difference that no scalar explains."""
        return None


class Capture(ABC):
    """One call of a step, while it is captured. The runner calls `run`, `compile`, `graph` and `launch`."""

    trace: Trace

    @abstractmethod
    def line(self) -> str:
        """The user's `FILE:LINE` that is running, if there is one."""

    @abstractmethod
    def before(self, tensor: Tensor) -> Any:
        """A device tensor's snapshot from before the step, the same object each time. None if it is new."""

    @abstractmethod
    def run(self, call: Call, given: Mapping[str, Any], observer: Observer) -> Any:
        """Return `call.function(given)`, called under `trace.tracing` and `observer.following`."""

    def count_operators(self) -> int:
        """How many have really run so far, any of which might have raised for other values."""
        return 0

    def compile(self) -> None:  # noqa: B027
        """Finish the graph. Raises `Unsupported` if it cannot be replayed; `launch` must still work."""

    def rebound(self) -> Sequence[Tensor]:
        """The tensors from before the step whose `.data` it replaced."""
        return ()

    def detach_if_spent(self, tensor: Tensor) -> None:  # noqa: B027
        """Detach a new tensor in place if its backward pass has run, unless `compile` has seen to that."""

    @abstractmethod
    def output_of(self, tensor: Tensor, argument_ids: Container[int]) -> int | Tensor:
        """A new tensor's position among the graph's outputs, or the old tensor of which it is an alias."""

    @abstractmethod
    def graph(self, inputs: Inputs) -> Graph:
        """Called once `output_of` has met every tensor that the step leaves. Both may raise `Unsupported`."""

    def launch(self) -> None:  # noqa: B027
        """Compute this call's own results, if `run` has not."""

    def report(self) -> None:  # noqa: B027
        """Once the capture is closed, add its compiles to the step's statistics."""


class Capturer(ABC):
    """What a back end gives `capture/` to turn the calls of one step function into graphs."""

    # Whether draws from torch's CPU generator are part of the graph, as they are where the CPU is the device.
    captures_host_draws = False
    # Whether a call that is not replayed runs as plain PyTorch, and is no graph at all.
    runs_eagerly = False

    @abstractmethod
    def owns(self, tensor: Tensor) -> bool:
        """Whether it is on the device, so that operators on it are captured. A replay asks for each input."""

    def is_device_tensor(self, value: Any) -> bool:
        cls = type(value)
        return issubclass(cls, Tensor) and not issubclass(cls, WrapperTensor) and self.owns(value)

    def wraps_others(self, tensor: Tensor) -> bool:
        """Whether a device tensor keeps its values in other tensors, as a DTensor does."""
        return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__

    def settings(self) -> Hashable:
        """The back end's part of the global state. A recording serves only calls that find the same."""
        return None

    def is_capturing(self) -> bool:
        """Whether the caller runs inside a step already, and so is part of that step's graph."""
        return trace.current() is not None

    def step(self, call: Call) -> contextlib.AbstractContextManager[Any]:
        """Entered around every call, whether it is replayed, captured or neither."""
        return contextlib.nullcontext()

    @abstractmethod
    def capture(self, call: Call) -> contextlib.AbstractContextManager[Capture]: ...

    def run_uncaptured(self, call: Call) -> Any:
        """Run a call of which no recording is wanted."""
        return call.run()

    def before_replay(self) -> None:  # noqa: B027
        """The last moment to wait for the device. Ctrl-C is deferred from here to the replay's end."""

    def check_later(self, checks: list[tuple[Callable[..., None], tuple[Any, ...]]]) -> None:
        """Take what a launched step gave to `trace.check_later`."""
        for check, args in checks:
            check(*args)
