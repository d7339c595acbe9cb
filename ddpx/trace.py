"""The step being traced, as seen by the code that runs inside it.

A replayed step runs no Python. The user's Python is observed, but most of ddpx's is not, and says here what
it depends on. Where no step is traced, as on the eager back end, these calls do nothing.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

__replay_scope__ = "trusted"


class Observer:
    """Receives the calls of this module's functions. This base, for unrecorded calls, ignores them."""

    # Whether the step may still be replayed, for all that it has done so far.
    can_replay = False

    def prevent_replay(self, reason: str) -> None: ...

    def guard(self, name: str, read: Callable[[], Any]) -> None: ...

    def on_replay(self, effect: Callable[[], None]) -> None: ...

    def state(self, holder: dict[str, Any], key: str) -> None: ...

    def uses(self, value: Any) -> None: ...

    def feeds_from(self, holders: list[Any]) -> None: ...

    def unobserved(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def following(self, step: "Trace") -> contextlib.AbstractContextManager[None]:
        """A back end enters it just around the step's own code."""
        return contextlib.nullcontext()


@dataclass
class Trace:
    # The type of the device whose operators are captured.
    device_type: str
    observer: Observer = field(default_factory=Observer)
    feeds: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] = field(default_factory=list)
    checks: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)
    # What the step is reading its inputs for, if that is to run on the host.
    host_work: str | None = None
    on_state: Callable[[Any], None] = lambda value: None
    before_graph_break: Callable[[], None] | None = None
    # Set by a back end that runs the step for real while it records it.
    host_call: Callable[..., Any] | None = None
    unrecorded: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


class _Local(threading.local):
    trace: Trace | None = None


_local = _Local()


def current() -> Trace | None:
    return _local.trace


def is_lazy() -> bool:
    """Whether operators only join a graph now, and run when the step has ended."""
    return _local.trace is not None and _local.trace.host_call is None


def is_captured(device: torch.device) -> bool:
    """Whether operators on this device are, at this moment, part of a step's graph."""
    return _local.trace is not None and _local.trace.device_type == device.type


@contextlib.contextmanager
def tracing(step: Trace | None) -> Iterator[None]:
    outer, _local.trace = _local.trace, step
    try:
        yield
    finally:
        _local.trace = outer


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Where ddpx calls the step's own code. The call is observed, and ddpx only passes the result on."""
    return function(*args, **kwargs)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Around a library's Python that ddpx calls for its own bookkeeping."""
    if (step := _local.trace) is None:
        yield
        return
    with step.observer.unobserved(), step.unrecorded():
        yield


def host_call(
    function: Callable[..., Any],
    /,
    *args: Any,
    writes: Sequence[torch.Tensor] = (),
    reads: list[Any] | None = None,
) -> Any:
    """Call `function(*args)` now, and at this point of each replay of a step that ran for real.

    Its tensors must be among `args`, and `writes` has those that it changes. It returns new tensors, one of
    its own, or an object for later host calls. If that can be called, it waits for work on those tensors.
    `reads` are the containers that it looks in, which the step must not have changed so far.
    """
    if (step := _local.trace) is None or step.host_call is None:
        return function(*args)
    step.observer.feeds_from(reads or [])
    return step.host_call(function, *args, writes=writes)


def prevent_replay(reason: str) -> None:
    """The step does something that a replay would leave out. `reason` completes "the step ..."."""
    if _local.trace is not None:
        _local.trace.observer.prevent_replay(reason)


def guard(name: str, read: Callable[[], Any]) -> None:
    """Replay this step only while `read()` gives what it does now: an object, a plain value or a tuple."""
    if _local.trace is not None:
        _local.trace.observer.guard(name, read)


def decide(name: str, question: Callable[..., bool], /, *args: Any) -> bool:
    """Return `question(*args)`, and guard only its answer, not all that it reads."""
    guard(name, functools.partial(question, *args))
    with unobserved():
        return question(*args)


def on_replay(effect: Callable[[], None]) -> None:
    """Call `effect` at each replay, in place of a change that the traced Python made on the host."""
    if _local.trace is not None:
        _local.trace.observer.on_replay(effect)


def state(holder: dict[str, Any], key: str) -> None:
    """`holder[key]` is about to be read, and perhaps changed or replaced."""
    if _local.trace is not None:
        _local.trace.on_state(holder.get(key))
        _local.trace.observer.state(holder, key)


def uses(value: Any) -> None:
    """The step depends on this tensor, or on this container and all that it holds."""
    if _local.trace is not None:
        _local.trace.observer.uses(value)


def before_graph_break(action: Callable[[], None]) -> None:
    """For the rest of this step, call `action` before a read launches what has been traced so far."""
    if _local.trace is not None:
        _local.trace.before_graph_break = action


def check_later(check: Callable[..., None], *args: Any) -> None:
    """Call `check(*args)` once the step has run, with its tensors on the host. Avoids a graph break."""
    if _local.trace is None:
        return check(*args)
    kept = tuple(arg.detach().clone() if isinstance(arg, torch.Tensor) else arg for arg in args)
    return _local.trace.checks.append((check, kept))


def feed(
    make: Callable[[], torch.Tensor],
    upload: Callable[..., list[torch.Tensor]],
    reads: list[Any] | None = None,
) -> torch.Tensor:
    """Upload `make()` as an input of the graph, and do so again before each replay.

    `reads` are the containers that `make` looks in, which the step must not have changed so far.
    """
    if _local.trace is not None and _local.trace.host_call is not None:
        return host_call(lambda: upload([make()])[0], reads=reads)
    (tensor,) = upload([make()])
    if _local.trace is not None:
        _local.trace.observer.feeds_from(reads or [])
        _local.trace.feeds.append((tensor, make))
    return tensor
