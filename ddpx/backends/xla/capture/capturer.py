"""XLA's side of `ddpx.capture`. Every call that is not replayed is traced under `torch_xla.compile`."""

import contextlib
import functools
import gc
import re
import sys
import threading
import time
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch_xla
from torch import Tensor

from ddpx import trace
from ddpx.backend import Call, Step
from ddpx.backends.xla.capture import cached_graph, flops
from ddpx.backends.xla.capture.graph import XlaGraph
from ddpx.backends.xla.capture.input_snapshot import InputSnapshot, gradients_of
from ddpx.backends.xla.capture.launch import Launch
from ddpx.backends.xla.capture.live_outputs import live_outputs, noting_hidden_holders
from ddpx.backends.xla.capture.moving_slices import MovingSlices
from ddpx.backends.xla.capture.pace import Pace
from ddpx.backends.xla.devices.base import Device
from ddpx.backends.xla.runtime import generator, lazy
from ddpx.backends.xla.runtime.live_tensors import live_tensors
from ddpx.backends.xla.runtime.reads import DeviceAccess, XlaTrace
from ddpx.backends.xla.torch_patches import autocast_regions, calls
from ddpx.capture.call_log import CallLog
from ddpx.capture.capturer import Capture, Capturer, Graph, Inputs
from ddpx.capture.explain import Recompiles, Signature
from ddpx.capture.guards import Unsupported
from ddpx.capture.observer.ages import collector_paused
from ddpx.host import frames, processes
from ddpx.libraries import torch_transformer
from ddpx.log import log
from ddpx.trace import Observer, Trace

# torch_xla forgets an executable after 2,048 others, and a recording is of no use without it.
_COMPILES_TO_FORGET = 1024
# For a rank that reads nothing from its device.
_CALLS_BETWEEN_VALUE_CHECKS = 100
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 5, 20


class XlaCapturer(Capturer):
    owns = staticmethod(lazy.on_device)  # type: ignore[assignment]
    is_capturing = staticmethod(lazy.in_compiled_step)

    def __init__(self, step: Step, device: Device, access: DeviceAccess) -> None:
        self.name, self.stats, self.access = step.name, step.stats, access
        self.recompiles, self.slices, self.seed = Recompiles(step), MovingSlices(), 0
        self._device, self._hlo_dir, self._pace, self._calls = device, step.hlo_dir, Pace(), 0
        self._file_name = "_".join(re.findall(r"\w+", step.name))
        self._dumped: set[bytes] = set()

    def wraps_others(self, tensor: Tensor) -> bool:
        return type(tensor) is not Tensor and not torch._is_functional_tensor(tensor)

    def settings(self) -> Hashable:
        autocast = torch.is_autocast_enabled("xla"), torch.get_autocast_dtype("xla")
        return *autocast, lazy.matmul_precision(), lazy.compiles() // _COMPILES_TO_FORGET

    @contextlib.contextmanager
    def step(self, call: Call) -> Iterator[None]:
        # The seed is set here, and not by each sync, so that tracing and replay draw the same numbers.
        with autocast_regions.of_the_caller(), generator.stream_of_a_step() as self.seed, calls.seen(False):
            self._device.before_step()
            self._calls += 1
            with self.stats.timed("device_wait"):
                if self._calls % _CALLS_BETWEEN_VALUE_CHECKS == 0:
                    self.access.check_values()
                cached_graph.sync(self.access)
            yield

    @contextlib.contextmanager
    def capture(self, call: Call) -> Iterator["XlaCapture"]:
        signature = Signature.of(call)
        with self._announcing_compiles(), torch_xla.compile(name=self._file_name), collector_paused():
            try:
                with contextlib.closing(XlaCapture(self, call, signature)) as capture:
                    yield capture
            except BaseException:
                self.access.skip_next_launch = True
                raise

    def run_uncaptured(self, call: Call) -> Any:
        with self.capture(call) as capture:
            result = capture.run(call, call.given, Observer())
            with contextlib.suppress(Unsupported), torch._C.DisableTorchFunction():
                capture.compile()
            capture.launch()
        capture.report()
        self.check_later(capture.trace.checks)
        return result

    def before_replay(self) -> None:
        self.wait_for_room()

    def check_later(self, checks: list[tuple[Callable[..., None], tuple[Any, ...]]]) -> None:
        self.access.checks += checks

    def wait_for_room(self) -> None:
        if not self._device.queues_steps or self._pace.must_wait():
            with self.stats.timed("device_wait"):
                lazy.wait_for_device()
            if self._device.queues_steps:
                self._pace.caught_up()
            self.access.raise_if_failed()

    def inspect_pending_graph(self, has_graph_break: bool) -> None:
        """Write its HLO and count its FLOPs, where the user has asked for either."""
        if self._hlo_dir is not None:
            self._dump_graph(self._hlo_dir)
        if self.stats.flops is not None:
            # What ran before a graph break is no longer in the graph.
            outputs = [] if has_graph_break else _pending_outputs()
            self.stats.flops[self.name] = flops.count(lazy.graph_text(outputs)) if outputs else 0

    def _dump_graph(self, folder: Path) -> None:
        outputs = _pending_outputs()
        if outputs and (graph := lazy.graph_hash(outputs)) not in self._dumped:
            self._dumped.add(graph)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._file_name}_{len(self._dumped)}.hlo").write_text(lazy.graph_text(outputs))

    @contextlib.contextmanager
    def _announcing_compiles(self) -> Iterator[None]:
        if not self.stats.is_rank_zero:
            yield
            return
        _compile_clock().step_name = self.name
        try:
            yield
        finally:
            _compile_clock().step_name = None


class XlaCapture(Capture):
    trace: XlaTrace

    def __init__(self, capturer: XlaCapturer, call: Call, signature: Signature) -> None:
        self._capturer, self._call, self._signature, self._log = capturer, call, signature, CallLog()
        self._compiles, self._compile_seconds = lazy.compiles(), lazy.compile_seconds()
        self._is_compiled = False
        with capturer.stats.timed("trace"), torch._C.DisableTorchFunction():
            self._launch = Launch(InputSnapshot(live_tensors()))
            seeds = [(generator.start_at(capturer.seed), 0)]
        self.trace = XlaTrace(
            "xla", on_state=self._launch.snapshot.add_uploaded, seed=capturer.seed, seeds=seeds
        )

    def line(self) -> str:
        return self.trace.line()

    def before(self, tensor: Tensor) -> Any:
        return self._launch.snapshot.find(tensor)

    def run(self, call: Call, given: Mapping[str, Any], observer: Observer) -> Any:
        capturer, step = self._capturer, self.trace
        step.observer, step.outermost = observer, sys._getframe()
        try:
            with (
                capturer.stats.timed("trace"),
                capturer.slices.tracing(),
                trace.tracing(step),
                torch_transformer.without_shortcuts.applied(),
                noting_hidden_holders.applied(),
                calls.made_by(self._call_torch),
                observer.following(step),
            ):
                result = call.function(given)
        finally:
            step.outermost = None
        for read in step.reads:
            if read.breaks_graph or read.fallback_op:
                capturer.stats.note_graph_break(f"In the {capturer.name}, {read.describe()}")
        capturer.inspect_pending_graph(step.graph_break is not None)
        return result

    def _call_torch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Every call of a torch function in the step comes through here."""
        result = self._capturer.slices.call(self.trace.line, function, args, kwargs)
        if not frames.is_ddpx(sys._getframe(2)):
            self._log.note(self.trace.line, function, args, kwargs, result)
        return result

    def compile(self) -> None:
        """Where this raises, torch_xla's own sync launches the trace, as only it knows all the outputs."""
        step = self.trace
        if step.graph_break or step.runs_script or self._capturer.access.intercept is not None:
            step.spent.clear()
            gc.collect(1)  # Garbage would be among the graph's outputs.
            raise Unsupported("runs a TorchScript module, which ddpx cannot see into. Use the original")
        self._launch.compile(live_outputs(step, self._launch.snapshot))
        self._is_compiled = True

    def rebound(self) -> Sequence[Tensor]:
        return self._launch.rebound

    def output_of(self, tensor: Tensor, argument_ids: Container[int]) -> int | Tensor:
        return self._launch.output_of(tensor, argument_ids)

    def graph(self, inputs: Inputs) -> Graph:
        return XlaGraph(self._launch, self.trace, inputs, functools.partial(getattr, self._capturer, "seed"))

    def launch(self) -> None:
        self._capturer.wait_for_room()
        if self._is_compiled:
            with torch._C.DisableTorchFunction(), processes.interrupts_deferred():
                self._launch.run()
                self._capturer.access.skip_next_launch = True

    def close(self) -> None:
        """Let go of the step's tensors, since torch_xla's sync makes an output of each that is alive."""
        del self._launch
        self.trace.observer, self.trace.on_state = Observer(), Trace.on_state

    def report(self) -> None:
        self._capturer.recompiles.note(
            self._call,
            self._signature,
            self._log,
            compiles=lazy.compiles() - self._compiles,
            seconds=lazy.compile_seconds() - self._compile_seconds,
            graph_break=self.trace.graph_break,
            known_cause=self._capturer.slices.new_cause,
        )


def _pending_outputs() -> list[Tensor]:
    lazy.wait_for_device()
    tensors = live_tensors()
    tensors += [gradient for _, gradient in gradients_of(tensors)]
    pairs = zip(tensors, lazy.pending(tensors), strict=True)
    return sorted((tensor for tensor, is_pending in pairs if is_pending), key=lazy.creation_order)


class _CompileClock:
    """Shows that a long compile is under way, from a thread, since XLA has the caller's."""

    def __init__(self) -> None:
        self.step_name: str | None = None
        threading.Thread(target=self._run, name="ddpx-compile-clock", daemon=True).start()

    def _run(self) -> None:
        elapsed, compiles = 0, -1
        while True:
            time.sleep(1)
            if (name := self.step_name) is None or not lazy.is_compiling():
                elapsed = 0
                continue
            elapsed, compiles = elapsed + 1 if compiles == lazy.compiles() else 1, lazy.compiles()
            if elapsed == _FIRST_NOTICE_SECONDS or elapsed % _NOTICE_SECONDS == 0:
                log.info(f"Compiling the {name}: {elapsed} s so far.")


_compile_clock = functools.cache(_CompileClock)
