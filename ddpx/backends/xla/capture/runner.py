"""Run a step as one graph: traced under `torch_xla.compile`, or replayed."""

import contextlib
import gc
import re
import sys
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch_xla

from ddpx import trace
from ddpx.backend import Call, Step
from ddpx.backends.xla.capture import cached_graph, flops
from ddpx.backends.xla.capture.arguments import Signature, signature_of
from ddpx.backends.xla.capture.explain import Traced, compile_clock, describe_read, describe_recompile
from ddpx.backends.xla.capture.input_snapshot import InputSnapshot, gradients_of
from ddpx.backends.xla.capture.launch import Launch
from ddpx.backends.xla.capture.live_outputs import NeedsSync, live_outputs, noting_hidden_holders
from ddpx.backends.xla.capture.moving_slices import MovingSlices
from ddpx.backends.xla.capture.pace import Pace
from ddpx.backends.xla.capture.public_values import public_values
from ddpx.backends.xla.capture.recording import Recording
from ddpx.backends.xla.capture.recordings import Kind, Recordings, Variant
from ddpx.backends.xla.devices.base import Device
from ddpx.backends.xla.runtime import generator, lazy, reads
from ddpx.backends.xla.runtime.live_tensors import live_tensors
from ddpx.backends.xla.torch_patches import autocast_regions, calls
from ddpx.capture import global_state
from ddpx.capture.arguments import Arguments
from ddpx.capture.call_log import CallLog
from ddpx.capture.guards import Unsupported
from ddpx.capture.observer.memory import is_device_tensor
from ddpx.capture.observer.observation import Observation
from ddpx.compile_stats import checkpoints
from ddpx.errors import DDPXError
from ddpx.host import frames, processes
from ddpx.libraries import torch_transformer
from ddpx.nested import named_leaves

_TRACES_BEFORE_NOTICE, _OF_ONE_KIND = 16, 8
# torch_xla forgets an executable after 2,048 others, and a recording is of no use without it.
_COMPILES_TO_FORGET = 1024
# For a rank that reads nothing from its device.
_CALLS_BETWEEN_VALUE_CHECKS = 100


@dataclass(kw_only=True)
class StepRunner(Step):
    device: Device
    _arguments: Arguments = field(default_factory=Arguments)
    _recordings: Recordings = field(default_factory=Recordings)
    _compiled: dict[str, Traced] = field(default_factory=dict)
    _dumped: set[bytes] = field(default_factory=set)
    _log: CallLog = field(default_factory=CallLog)
    _slices: MovingSlices = field(default_factory=MovingSlices)
    _pace: Pace = field(default_factory=Pace)
    _traces_in_a_row: int = 0
    _calls: int = 0

    def __post_init__(self) -> None:
        self._file_name = "_".join(re.findall(r"\w+", self.name))

    def run(self, call: Call) -> Any:
        if lazy.in_compiled_step():
            return call.run()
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
        with self._timed("device_wait"):
            cached_graph.sync()
        try:
            return self._replay_or_trace(call, seed) if self.replay else self._trace(call, seed)[0]
        finally:
            self._arguments.values.clear()

    def _replay_or_trace(self, call: Call, seed: int) -> Any:
        obstacle, settings, recordings = global_state.obstacle(), global_state.settings(), self._recordings
        # A launch makes an object for each output before it frees the old ones, which looks like growth.
        with torch._C.DisableTorchFunction(), _collector_paused():
            form = self._arguments.take(call.given)
            key: Hashable = (
                call.phase,
                call.form,
                form,
                settings,
                lazy.matmul_precision(),
                lazy.compiles() // _COMPILES_TO_FORGET,
            )
            kind = recordings.kind(key)
            variant, replay = (None, None) if obstacle else recordings.find(kind, seed)
            if variant is not None and replay is not None:
                variant.unchecked_since = variant.unchecked_since or (call.number, checkpoints.count)
                self._wait_for_room()
                self.stats.calls["replayed"] += 1
                self.stats.not_replayed.pop(self.name, None)
                self._traces_in_a_row = 0
                with processes.interrupts_deferred():
                    return replay()
        should_observe = recordings.should_observe(kind) and not obstacle
        result, outcome = self._trace(call, seed, should_observe)
        if isinstance(outcome, str):
            recordings.end_burst(kind)
        self._take(kind, variant, obstacle or outcome)
        return result

    def _take(self, kind: Kind, variant: Variant | None, outcome: Recording | str | None) -> None:
        if isinstance(outcome, str):
            kind.reason = outcome
        elif outcome is not None and (difference := self._recordings.take(kind, variant, outcome)):
            assert variant is not None
            raise DDPXError(variant.describe_failed_check(self.name, difference))
        self._traces_in_a_row += 1
        if self._traces_in_a_row == self._calls:
            self.stats.not_replayed[self.name] = kind.reason
        if kind.traces_in_a_row == _OF_ONE_KIND or self._traces_in_a_row == _TRACES_BEFORE_NOTICE:
            notice = f"The {self.name} is being traced, not replayed"
            self.stats.say_once(f"{notice}: {kind.reason}.", notice)

    def _trace(
        self, call: Call, seed: int, should_observe: bool = False
    ) -> tuple[Any, Recording | str | None]:
        """The result, and if it was observed, its recording or why there is none."""
        signature = signature_of(named_leaves(call.arguments))
        if self.stats.is_rank_zero:
            compile_clock().step_name = self.name
        try:
            with torch_xla.compile(name=self._file_name), _launching_nothing_on_error(), _collector_paused():
                compiles, compile_seconds = lazy.compiles(), lazy.compile_seconds()
                step = reads.TraceWithReads()
                result, outcome = self._trace_and_launch(call, step, seed, should_observe)
        finally:
            if self.stats.is_rank_zero:
                compile_clock().step_name = None
        if isinstance(outcome, Recording):
            with torch._C.DisableTorchFunction():
                outcome.settle()
        self.stats.calls["traced"] += 1
        if count := lazy.compiles() - compiles:
            self._explain(call, signature, step, count, lazy.compile_seconds() - compile_seconds)
        elif call.phase not in self._compiled:  # An earlier run in this process compiled it.
            self._compiled[call.phase] = Traced(signature, public_values(self.roots, self.opaque), self._log)
        return result, outcome

    def _trace_and_launch(
        self, call: Call, step: reads.TraceWithReads, seed: int, should_observe: bool
    ) -> tuple[Any, Recording | str | None]:
        with self._timed("trace"), torch._C.DisableTorchFunction():
            snapshot, recordings = InputSnapshot(live_tensors()), self._recordings
            step.on_state = lambda value: snapshot.add_uploaded(value) if is_device_tensor(value) else None
            step.seed, step.seeds = seed, [(generator.start_at(seed), 0)]
            observation = None
            if should_observe:
                step.observer = observation = Observation(
                    self._arguments, recordings.changing, snapshot.find, step.line, recordings.suspects
                )
        result = self._run_python(call, step, observation)
        outcome: Recording | str | None = observation.unsupported if observation else None
        try:
            with torch._C.DisableTorchFunction():
                launch = _compiled(step, snapshot)
                if observation is not None and outcome is None:
                    try:
                        outcome = Recording(observation, step, launch, self._arguments, result)
                    except Unsupported as obstacle:
                        outcome = observation.unsupported or f"it {obstacle}"
                self._wait_for_room()
                with processes.interrupts_deferred():
                    launch.run()
                    reads.access.skip_next_launch = True
        except NeedsSync as reason:
            outcome = (outcome or f"it {reason}") if observation else None
            self._wait_for_room()
        finally:
            if observation is not None:
                observation.close()
            step.observer, step.on_state = trace.Observer(), trace.Trace.on_state
        return result, outcome

    def _run_python(self, call: Call, step: reads.TraceWithReads, observation: Observation | None) -> Any:
        self._log = log = CallLog()

        def make_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = self._slices.call(step.line, function, args, kwargs)
            if not frames.is_ddpx(sys._getframe(2)):
                log.note(step.line, function, args, kwargs, result)
            return result

        step.outermost = sys._getframe()
        self._slices.start_trace()
        try:
            with (
                self._timed("trace"),
                trace.tracing(step),
                torch_transformer.without_shortcuts.applied(),
                noting_hidden_holders.applied(),
                calls.made_by(make_call),
                observation.following(step) if observation else contextlib.nullcontext(),
            ):
                given = self._arguments.named() if observation else call.given
                result = call.function(given)
        finally:
            step.outermost = None
            self._slices.end_trace()
        for read in step.reads:
            if read.cuts_graph or read.fallback_op:
                self.stats.note_graph_break(f"In the {self.name}, {describe_read(read)}")
        if self.hlo_dir is not None:
            self._dump_graph(self.hlo_dir)
        if self.stats.flops is not None and (self.name, call.phase) not in self.stats.flops:
            # What ran before a cut is no longer in the graph.
            outputs = [] if step.was_cut else _pending_outputs()
            self.stats.flops[self.name, call.phase] = flops.count(lazy.graph_text(outputs)) if outputs else 0
        return result, step.checks

    def _wait_for_room(self) -> None:
        if not self.device.queues_steps or self._pace.must_wait():
            with self._timed("device_wait"):
                lazy.wait_for_device()
            if self.device.queues_steps:
                self._pace.caught_up()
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
        self.stats.note_graph(self.name, call.number, reason, is_expected, count, seconds)

    def _dump_graph(self, folder: Path) -> None:
        outputs = _pending_outputs()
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
            self.stats.seconds[activity] += time.perf_counter() - start


def _pending_outputs() -> list[torch.Tensor]:
    lazy.wait_for_device()
    tensors = live_tensors()
    tensors += [gradient for _, gradient in gradients_of(tensors)]
    pairs = zip(tensors, lazy.pending(tensors), strict=True)
    return sorted((tensor for tensor, is_pending in pairs if is_pending), key=lazy.creation_order)


@contextlib.contextmanager
def _launching_nothing_on_error() -> Iterator[None]:
    try:
        yield
    except BaseException:
        reads.access.skip_next_launch = True
        raise


def _compiled(step: reads.TraceWithReads, snapshot: InputSnapshot) -> Launch:
    if step.was_cut or step.runs_script or reads.access.intercept is not None:
        step.spent.clear()
        gc.collect(1)  # Garbage would be among the graph's outputs.
        raise NeedsSync("runs a TorchScript module, which ddpx cannot see into. Use the original")
    (launch := Launch(snapshot)).compile(live_outputs(step, snapshot))
    return launch


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
