"""Run a step as one graph: traced under `torch_xla.compile`, or replayed."""

import contextlib
import gc
import re
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch_xla

from ddpx import trace
from ddpx.backend import Call, Step
from ddpx.host import frames, processes
from ddpx.libraries import torch_transformer
from ddpx.nested import named_leaves
from ddpx.xla import generator, lazy, reads
from ddpx.xla.devices.base import Device
from ddpx.xla.live_tensors import live_tensors
from ddpx.xla.step import arguments as argument_tools
from ddpx.xla.step import cached_graph
from ddpx.xla.step.arguments import PLAIN, Signature
from ddpx.xla.step.call_log import CallLog
from ddpx.xla.step.explain import Traced, compile_clock, describe_read, describe_recompile
from ddpx.xla.step.moving_slices import MovingSlices
from ddpx.xla.step.public_values import public_values
from ddpx.xla.step.python_state import PythonState, is_device_tensor
from ddpx.xla.step.recorder import Recorder
from ddpx.xla.step.replay import Recordings, Variant
from ddpx.xla.torch_patches import autocast_regions, calls

_TRACES_BEFORE_NOTICE = 16
# For a rank that reads nothing from its device.
_CALLS_BETWEEN_VALUE_CHECKS = 100


@dataclass(kw_only=True)
class StepRunner(Step):
    device: Device
    _leaves: dict[str, Any] = field(default_factory=dict)
    _compiled: dict[str, Traced] = field(default_factory=dict)
    _dumped: set[bytes] = field(default_factory=set)
    _log: CallLog = field(default_factory=CallLog)
    _slices: MovingSlices = field(default_factory=MovingSlices)
    _traces_in_a_row: int = 0
    _calls: int = 0

    def __post_init__(self) -> None:
        self._recordings = Recordings(self.name, self.replays_before_first_check)
        self._file_name = "_".join(re.findall(r"\w+", self.name))

    def run(self, call: Call) -> Any:
        if lazy.in_compiled_step():
            return call.function()
        # The seed is set here, and not by each sync, so that tracing and replay draw the same numbers.
        with autocast_regions.of_the_caller(), generator.stream_of_a_step() as seed, calls.seen(False):
            result, checks = self._run(call, seed)
        reads.access.checks += checks
        return result

    def _run(self, call: Call, seed: int) -> Any:
        self.device.before_step()
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_VALUE_CHECKS == 0:
            with self._timed("device_wait"):
                reads.check_values()
        # One dictionary for all calls: recordings look their inputs up in it.
        self._leaves.update(named_leaves(call.arguments))
        try:
            signature = argument_tools.signature_of(self._leaves)
            precision = torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla")
            key, variant = (call.phase, signature, torch.is_grad_enabled(), precision), None
            if self.replay:
                with self._timed("device_wait"):
                    cached_graph.sync()
                variant = self._recordings.find(key)
            if variant is not None and variant.may_replay and not call.must_trace:
                return self._replay(variant, seed)
            return self._trace(call, signature, key, variant, seed)
        finally:
            self._leaves.clear()

    def _replay(self, variant: Variant, seed: int) -> Any:
        lazy.set_seed(seed)
        launch = variant.recording.prepare()
        self._wait_for_room()
        variant.replays_since_check += 1
        self.journal.calls["replayed"] += 1
        self._traces_in_a_row = 0
        # A launch makes an object for each output before it frees the old ones, which looks like growth.
        with _collector_paused(), processes.interrupts_deferred():
            return launch()

    def _trace(
        self, call: Call, signature: Signature, key: Hashable, variant: Variant | None, seed: int
    ) -> Any:
        if self.journal.speaks:
            compile_clock().step_name = self.name
        try:
            with torch_xla.compile(name=self._file_name), _launching_nothing_on_error():
                lazy.set_seed(seed)
                compiles, compile_seconds = lazy.compiles(), lazy.compile_seconds()
                step = reads.TraceWithReads()
                with _without_surprise_outputs():
                    result = (
                        self._record(call, step, key, variant)
                        if self.replay
                        else self._run_python(call, step)
                    )
                self._wait_for_room()
        finally:
            if self.journal.speaks:
                compile_clock().step_name = None
        self.journal.calls["traced"] += 1
        if count := lazy.compiles() - compiles:
            self._explain(call, signature, step, count, lazy.compile_seconds() - compile_seconds)
        elif call.phase not in self._compiled:  # An earlier run in this process compiled it.
            self._compiled[call.phase] = Traced(signature, public_values(self.roots, self.opaque), self._log)
        return result

    def _run_python(
        self, call: Call, step: reads.TraceWithReads, run: Callable[..., Any] | None = None
    ) -> Any:
        self._log = log = CallLog()

        def make_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = self._slices.call(step.line, function, args, kwargs)
            if not frames.is_ddpx(sys._getframe(2)):
                log.note(step.line, function, args, kwargs, result)
            return result

        def function() -> Any:
            step.outermost = sys._getframe()
            self._slices.start_trace()
            try:
                with calls.made_by(make_call):
                    return call.function(), step.checks
            finally:
                step.outermost = None
                self._slices.end_trace()

        with (
            self._timed("trace"),
            trace.tracing(step),
            torch_transformer.without_shortcuts.applied(),
        ):
            result = run(function) if run else function()
        for read in step.reads:
            if read.cuts_graph or read.fallback_op:
                self.journal.note_cut(f"In the {self.name}, {describe_read(read)}")
        if self.hlo_dir is not None:
            self._dump_graph(self.hlo_dir)
        return result

    def _record(self, call: Call, step: reads.TraceWithReads, key: Hashable, variant: Variant | None) -> Any:
        with self._timed("device_wait"):
            lazy.wait_for_device()
        objects = {name: leaf for name, leaf in self._leaves.items() if not isinstance(leaf, PLAIN)}
        for name, leaf in objects.items():
            if not is_device_tensor(leaf) and hasattr(leaf, "__array__"):
                step.obstacles.append(f"takes {name} on the host. Move it to the device first")
        recorder = Recorder(step, self._leaves, PythonState(self.roots | objects, self.opaque))
        self._run_python(call, step, recorder.run)
        recording, launch = recorder.finish() or (None, lambda: recorder.result)
        with processes.interrupts_deferred():
            result = launch()
        self._recordings.check(key, variant, recording, step.obstacles)
        self._traces_in_a_row += not call.must_trace
        if self._traces_in_a_row == _TRACES_BEFORE_NOTICE:
            self.journal.say_once(
                f"The {self.name} is being traced, not replayed: {self._recordings.reason}."
            )
        return result

    def _wait_for_room(self) -> None:
        if not self.device.queues_steps:
            with self._timed("device_wait"):
                lazy.wait_for_device()
            reads.access.raise_if_failed()

    def _explain(
        self, call: Call, signature: Signature, step: reads.TraceWithReads, count: int, seconds: float
    ) -> None:
        earlier = self._compiled.get(call.phase)
        now = Traced(signature, public_values(self.roots, self.opaque), self._log)
        reason, is_expected = call.phase or "first call", True
        if earlier is not None:
            reason, is_expected = describe_recompile(call, earlier, now, step.reads, self._slices.new_line)
        # Later calls are compared with the usual shape, not with an excused one.
        is_excused = earlier is not None and is_expected
        self._compiled[call.phase] = earlier._replace(values=now.values) if earlier and is_excused else now
        if count > 1:
            reason += f" (cut into {count} graphs)"
        self.journal.note_graph(self.name, call.number, reason, is_expected, count, seconds)

    def _dump_graph(self, folder: Path) -> None:
        lazy.wait_for_device()
        tensors = live_tensors()
        tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
        outputs = [
            tensor for tensor, is_pending in zip(tensors, lazy.pending(tensors), strict=True) if is_pending
        ]
        outputs.sort(key=lazy.creation_order)
        if outputs and (graph := lazy.graph_hash(outputs)) not in self._dumped:
            self._dumped.add(graph)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._file_name}_{len(self._dumped)}.hlo").write_text(lazy.graph_text(outputs))

    @contextlib.contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.journal.seconds[activity] += time.perf_counter() - start


@contextlib.contextmanager
def _launching_nothing_on_error() -> Iterator[None]:
    try:
        yield
    except BaseException:
        reads.access.skip_next_launch = True
        raise


@contextlib.contextmanager
def _without_surprise_outputs() -> Iterator[None]:
    """Every live tensor is an output of the graph, so garbage collected at odd times recompiles it."""
    with _collector_paused():
        yield
        gc.collect(0)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
