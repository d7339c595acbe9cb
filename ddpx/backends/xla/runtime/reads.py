"""Stand between Python and the device wherever a value is read or a graph is launched.

Left alone, torch_xla computes a value that is read early by running just its part of the graph, and
runs that part again with the rest. A collective in it would then run twice on one rank. It also
reports a failed collective as its own error, and can crash on what the failed graph left behind.
"""

import numbers
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch_xla

from ddpx import trace
from ddpx.backends.xla.runtime import bad_values, lazy
from ddpx.backends.xla.runtime.overrides import Override, operator_named
from ddpx.errors import DDPXError
from ddpx.host import processes
from ddpx.host.frames import users_line
from ddpx.nested import map_tensors
from ddpx.patches import Changes

_RAISING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGHUP, signal.SIGUSR1)
_launch_only, _download = torch_xla._XLAC._xla_sync_multi, torch_xla._XLAC._xla_get_cpu_tensors


@dataclass
class Read:
    """A device value that the step read, with the line of the user's that led there."""

    line: str
    breaks_graph: bool
    fallback_op: str | None
    host_work: str | None

    def describe(self) -> str:
        if self.host_work:
            return f"{self.line} calls {self.host_work}, which runs on the host and so causes a graph break."
        if self.fallback_op:
            return (
                f"{self.line} uses {self.fallback_op}, which XLA cannot run. It falls back to the CPU and "
                "causes a graph break. Prefer ops with static shapes, such as torch.where to a boolean mask."
            )
        return (
            f"{self.line} reads a value from the device, which causes a graph break. Keep it a tensor "
            "(log the tensor itself; use torch.where for an `if`), or read it outside the step."
        )


@dataclass
class XlaTrace(trace.Trace):
    reads: list[Read] = field(default_factory=list)
    # The frame that calls the step, while it does.
    outermost: Any = None
    seed: int = 0
    # Each seed that the graph takes, and how many draws after `seed` it is.
    seeds: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    # The autograd nodes from which a backward pass has freed the history.
    spent: list[Any] = field(default_factory=list)
    runs_script: bool = False
    _fallbacks: dict[str, int] = field(default_factory=lazy.fallback_counts)

    @property
    def graph_break(self) -> str | None:
        """The line of the first graph break, if there was one."""
        return next((read.line for read in self.reads if read.breaks_graph), None)

    def line(self) -> str:
        return users_line(self.outermost)

    def note_read(self, breaks_graph: bool) -> None:
        before, self._fallbacks = self._fallbacks, lazy.fallback_counts()
        fell_back = [op for op, count in self._fallbacks.items() if count != before.get(op)]
        op = next((op for op in fell_back if op != "aten::_local_scalar_dense"), None)
        self.reads.append(Read(self.line() or "the step", breaks_graph, op, self.host_work))
        self.observer.prevent_replay(
            "reads a value from the device. Keep it a tensor, or read it outside the step"
        )
        if breaks_graph and self.before_graph_break is not None:
            self.before_graph_break()


@dataclass
class DeviceAccess:
    """Every read and launch passes through it. The back end hands it to its transport and its capturers."""

    has_unlaunched_collectives: Callable[[], bool] = lambda: False
    raise_if_collective_failed: Callable[[], None] = lambda: None
    kernel_failure: Callable[[], str | None] = lambda: None
    # Where a plugin calls back. Even a read of a plain copy launches a graph, which may compile.
    launches_need_python: bool = False
    # Called before each read with its tensors, and before each launch with none. A plan takes the graph here.
    intercept: Callable[[Sequence[torch.Tensor]], None] | None = None
    blocked_since: float | None = None
    reads: int = 0
    # What launched steps gave to `trace.check_later`.
    checks: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)
    # `torch_xla.compile` launches in a `finally`, so even the half of a step that raised.
    skip_next_launch: bool = False

    def raise_if_failed(self) -> None:
        self.raise_if_collective_failed()
        if (failure := self.kernel_failure()) is not None:
            raise DDPXError(
                f"An operator failed on the device: {failure} "
                "What its graph would have written is lost, so this process cannot use the device again."
            )

    def check_values(self) -> None:
        """Raise if a launched graph met a bad value, such as an index out of range. This may wait for it."""
        if (record := bad_values.take_launched()) is not None:
            lazy.wait_for_device()
            bad_values.raise_if_faulty(*self._guarded(_download, [record]))
        if self.checks:
            checks, self.checks = self.checks, []
            lazy.wait_for_device()
            for check, args in checks:
                check(*map_tensors(args, self._on_host))

    def wait_for_last_launch(self, idle: torch.Tensor) -> None:
        """Wait as a sync does: until the last graph is queued, not until it ends. `idle` is not pending."""
        self._guarded(_launch_only, [idle], [], False, False)

    def overrides(self) -> list[Override]:
        """The kernels that send ATen's reading operators through this object."""
        return [
            Override(operator_named(name), "XLA", partial(self._operator, name), takes_stock_kernel=True)
            for name in _READING_OPS
        ]

    def guard_bindings(self, changes: Changes) -> None:
        for names, guard in (
            (("_xla_get_cpu_tensors", "_xla_sync_multi"), self._read_binding),
            (("_xla_step_marker", "_xla_sync_live_tensors"), self._launch),
            (("_xla_wait_device_ops", "_run_cached_graph"), self._guarded),
            (("_xla_warm_up_cache", "_get_graph_hash"), self._may_compile),
            (("_clear_pending_irs",), _discard),
        ):
            for name in names:
                changes.set(torch_xla._XLAC, name, partial(guard, getattr(torch_xla._XLAC, name)))

    def _guarded(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.raise_if_failed()
        outer, self.blocked_since = self.blocked_since, time.monotonic()
        try:
            return call(*args, **kwargs)
        except (RuntimeError, ValueError):  # XLA's own errors come as either.
            self.raise_if_failed()
            bad_values.clear()  # A graph that fails leaves its outputs with no value.
            raise
        finally:
            self.blocked_since = outer

    def _may_compile(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The hash of the wiring and the cache are Python that C calls, where no handler may raise."""
        with processes.interrupts_deferred(_RAISING_SIGNALS):
            return self._guarded(call, *args, **kwargs)

    def _launch(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.skip_next_launch:
            self.skip_next_launch = False
            return None
        if isinstance(step := trace.current(), XlaTrace):
            step.note_read(breaks_graph=True)
        if self.intercept:
            self.intercept(())
        return self._may_compile(call, *args, **kwargs)

    def _read(self, tensors: Sequence[torch.Tensor], call: Callable[[], Any]) -> Any:
        self.reads += 1
        is_pending = any(lazy.pending(tensors))
        if isinstance(step := trace.current(), XlaTrace):
            step.note_read(breaks_graph=is_pending)
        if self.intercept:
            self.intercept(tensors)
        if is_pending and self.has_unlaunched_collectives():
            with trace.tracing(None):  # This graph break is noted already.
                lazy.launch_pending()
        elif is_pending or self.launches_need_python:
            self._may_compile(_launch_only, [*tensors, *bad_values.unlaunched()], [], False, False)
        lazy.wait_for_device()
        self.check_values()
        return self._guarded(call)

    def _read_binding(self, call: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return self._read(tensors, partial(call, tensors, *args, **kwargs))

    def _on_host(self, launched: torch.Tensor) -> torch.Tensor:
        return self._guarded(_download, [launched])[0] if lazy.on_device(launched) else launched

    def _operator(self, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name == "_to_cpu":
            args = (_numbers_as_tensors(args[0]),)
        if tensors := _READING_OPS[name](*args, **kwargs):
            return self._read(tensors, partial(stock, *args, **kwargs))
        if name == "_to_copy" and _is_plain_upload(args[0], kwargs.get("device")):
            # torch_xla marks a scalar that it uploads as read-only. A step that updates it, as batch
            # norm does its count, could then donate it only from the second time on: a second graph.
            # Its way also traces an op for every upload, which would cost each replay a full sync.
            return lazy.upload([args[0].to(kwargs.get("dtype") or args[0].dtype)])[0]
        if name == "copy":
            args = (args[0], _in_own_buffer(args[1]), *args[2:])
        result = stock(*args, **kwargs)
        return _in_own_buffer(result) if name == "_to_copy" and lazy.on_device(args[0]) else result


def _discard(call: Callable[[str], None], device: str) -> None:
    bad_values.forget_unlaunched()
    call(device)


def _tensors_read_by_to_copy(tensor: torch.Tensor, **options: Any) -> list[torch.Tensor]:
    target = options.get("device")
    return [tensor] if target is not None and target.type != "xla" and lazy.on_device(tensor) else []


_READING_OPS: dict[str, Callable[..., list[torch.Tensor]]] = {
    # `.item()` and every op that falls back to the CPU go through `_to_cpu`.
    "_to_cpu": lambda tensors: [
        tensor for tensor in tensors if tensor is not None and lazy.on_device(tensor)
    ],
    "_to_copy": _tensors_read_by_to_copy,
    "copy": lambda target, source, *_, **__: [] if lazy.on_device(target) else [source],
}


def _in_own_buffer(source: torch.Tensor) -> torch.Tensor:
    """A copy shares its source's buffer, and is lost when the next step donates that buffer."""
    has_a_buffer = lazy.on_device(source) and not lazy.pending([source])[0]
    return torch.view_copy(source, source.shape) if has_a_buffer else source


def _is_plain_upload(source: torch.Tensor, target: torch.device | None) -> bool:
    is_dense = (
        source.is_cpu and source.layout == torch.strided and not source.is_conj() and not source.is_neg()
    )
    return is_dense and target is not None and target.index in (None, lazy.device().index)


def _numbers_as_tensors(operands: list[Any]) -> list[Any]:
    """A scalar operand of an op that falls back reaches Python as a number, and must leave as a tensor."""
    is_double = any(getattr(operand, "dtype", None) == torch.float64 for operand in operands)
    return [
        torch.tensor(item, dtype=torch.float64 if is_double and type(item) is float else None, device="cpu")
        if isinstance(item, numbers.Number)
        else item
        for item in operands
    ]
