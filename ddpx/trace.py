"""The step being traced, as seen by the code that runs inside it.

A replayed step runs no Python. Code that keeps state on the host, or that cannot be replayed, says so here.
Where no step is traced, as on the eager back end, these calls do nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

# A name, a way to read a value, and the value that a replay needs.
Guard = tuple[str, Callable[[], Any], Any]


@dataclass
class Trace:
    obstacles: list[str] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    effects: list[Callable[[], None]] = field(default_factory=list)
    feeds: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] = field(default_factory=list)
    checks: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)
    # What the step is reading its inputs for, if that is to run on the host.
    host_work: str | None = None
    # Set while recording for replay.
    add_state: Callable[[dict[str, Any], str], None] = lambda holder, key: None
    add_root: Callable[[str, Any], None] = lambda name, root: None


class _Local(threading.local):
    trace: Trace | None = None


_local = _Local()


def current() -> Trace | None:
    return _local.trace


@contextlib.contextmanager
def tracing(step: Trace | None) -> Iterator[None]:
    outer, _local.trace = _local.trace, step
    try:
        yield
    finally:
        _local.trace = outer


def prevent_replay(reason: str) -> None:
    """The step does something that a replay would leave out. `reason` completes "the step ..."."""
    if _local.trace is not None:
        _local.trace.obstacles.append(reason)


def guard(name: str, read: Callable[[], Any]) -> None:
    """Replay this step only while `read()` equals what it returns now."""
    if _local.trace is not None:
        _local.trace.guards.append((name, read, read()))


def on_replay(effect: Callable[[], None]) -> None:
    """Call `effect` at each replay, in place of a change that the traced Python made on the host."""
    if _local.trace is not None:
        _local.trace.effects.append(effect)


def check_later(check: Callable[..., None], *args: Any) -> None:
    """Call `check(*args)` once the step has run, with its tensors on the host. Reading now would cut it."""
    if _local.trace is None:
        return check(*args)
    kept = tuple(arg.detach().clone() if isinstance(arg, torch.Tensor) else arg for arg in args)
    return _local.trace.checks.append((check, kept))


def feed(make: Callable[[], torch.Tensor], upload: Callable[..., list[torch.Tensor]]) -> torch.Tensor:
    """Upload `make()` as an input of the graph, and do so again at each replay."""
    (tensor,) = upload([make()])
    if _local.trace is not None:
        _local.trace.feeds.append((tensor, make))
    return tensor


def state(holder: dict[str, Any], key: str) -> None:
    """The device tensor `holder[key]` is about to be read, changed or replaced by the step."""
    if _local.trace is not None:
        _local.trace.add_state(holder, key)


def watch(name: str, root: Any) -> None:
    """The step depends on the attributes of `root`."""
    if _local.trace is not None:
        _local.trace.add_root(name, root)
