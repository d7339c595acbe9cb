"""The native back end's side of `ddpx.capture`. A call that is not replayed runs eagerly, recorded or not."""

import collections
import contextlib
import operator
import sys
import types
import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ddpx import trace
from ddpx.backend import Call, Step
from ddpx.backends.native.capture import generators, running
from ddpx.backends.native.capture.cuda_graphs import ResultBuffers
from ddpx.backends.native.capture.executable import Executable
from ddpx.backends.native.capture.functions import Functions
from ddpx.backends.native.capture.graph import NativeGraph, Owner
from ddpx.backends.native.capture.recorder import Recorder
from ddpx.backends.native.capture.runtime import Runtime
from ddpx.backends.native.capture.tape import Node, Tape, Value
from ddpx.capture.capturer import Capture, Capturer, Graph, Inputs
from ddpx.capture.guards import Unsupported
from ddpx.capture.observer.guard_builder import content_of
from ddpx.host import frames, heap
from ddpx.libraries import torch_distributions, transformers

# A step's first graph is compiled at once, and its n-th after n - 1 times so many replays.
_REPLAYS_TO_COMPILE, _MOST_COMPILES = 16, 8
_C = torch._C
# What kernels read of torch's settings, and so what a CUDA graph or a compiled graph has built in.
_SETTINGS = (
    *(_C._get_cudnn_enabled, _C._get_cudnn_benchmark, _C._get_cudnn_deterministic, _C._get_mkldnn_enabled),
    *(_C._get_cublas_allow_fp16_reduced_precision_reduction, torch.get_num_threads),
    _C._get_deterministic_algorithms,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
)
_PRECISIONS = [(backend, kind) for backend in ("cuda", "mkldnn") for kind in ("matmul", "conv", "rnn")]


class NativeCapturer(Capturer):
    runs_eagerly = True

    def __init__(self, step: Step, runtime: Runtime) -> None:
        self._step, self.runtime = step, runtime
        self.captures_host_draws = runtime.device.type == "cpu"
        self.owner = Owner(self._executable, self._prepare, self._run, runtime.upload)
        self._executables: weakref.WeakValueDictionary[Hashable, Executable] = weakref.WeakValueDictionary()
        self._buffers, self._compiles = ResultBuffers(), collections.Counter[str]()
        self._wants_compile, self._was_replayed = step.compile, False
        self._phase, self._number = "", 0

    def owns(self, tensor: Tensor) -> bool:
        return self.runtime.owns(tensor)

    def is_capturing(self) -> bool:
        return running.current() is not None

    def settings(self) -> Hashable:
        precisions = (_C._get_fp32_precision_getter(*each) for each in _PRECISIONS)  # type: ignore[attr-defined]
        return *map(operator.call, _SETTINGS), *precisions

    @contextlib.contextmanager
    def step(self, call: Call) -> Iterator[None]:
        # Where an autocast region spans calls, it would keep the weights of the first.
        torch.clear_autocast_cache()
        self._phase, self._number = call.phase, call.number
        yield
        torch.clear_autocast_cache()

    def meets_compiled_code(self, is_recording: bool = False) -> bool:
        """Code under `torch.compile` asks to compile the whole step, unless that is never replayed."""
        self._wants_compile = True
        return is_recording or self._was_replayed

    def run_uncaptured(self, call: Call) -> Any:
        self._buffers.clear()
        with running.running(step := running.RunningStep(self.meets_compiled_code)):
            result = call.run()
        step.detach_spent([each for each in tree_leaves(result) if isinstance(each, Tensor)])
        return result

    @contextlib.contextmanager
    def capture(self, call: Call) -> Iterator["NativeCapture"]:
        self._buffers.clear()
        is_on_cpu = self.runtime.device.type == "cpu"
        mapping = heap.mapping_large_blocks.applied() if is_on_cpu else contextlib.nullcontext()
        with self._step.stats.timed("trace"), mapping:
            yield NativeCapture(self)

    def check_later(self, checks: list[tuple[Callable[..., None], tuple[Any, ...]]]) -> None:
        self.runtime.check_later(checks)

    def _executable(self, key: Hashable, tape: Tape) -> Executable:
        if (executable := self._executables.get(key := (key, self.settings()))) is None:
            executable = self._executables[key] = Executable(tape, self.runtime.pool, self._step.stats)
        return executable

    def _prepare(self, executable: Executable) -> None:
        self._was_replayed = True
        if not self._wants_compile or executable.is_compiled:
            return
        earlier = self._compiles[self._phase]
        if earlier < _MOST_COMPILES and executable.runs >= earlier * _REPLAYS_TO_COMPILE:
            self._compiles[self._phase] += 1
            seconds = self.runtime.compile(executable, self._step)
            reason = "another graph that is replayed often" if earlier else self._phase or "first replay"
            self._step.stats.note_graph(self._step.name, self._number, reason, True, 1, seconds)

    def _run(self, executable: Executable, values: dict[int, Any]) -> list[Tensor]:
        return executable.run(values, self._buffers)


class NativeCapture(Capture):
    def __init__(self, capturer: NativeCapturer) -> None:
        self._capturer, self.trace = capturer, trace.Trace(capturer.runtime.device.type)
        self._outermost: types.FrameType | None = None
        self._recorder = recorder = Recorder(
            self.trace, capturer.runtime.device, capturer.runtime.owns, self.line
        )
        self.trace.host_call, self.trace.unrecorded = recorder.call_on_host, recorder.paused
        self._running = running.RunningStep(lambda: capturer.meets_compiled_code(True), Functions(recorder))
        self._results: dict[Value, int] = {}
        self._returned: list[Tensor] = []
        self._arguments: set[int] = set()

    def line(self) -> str:
        return frames.users_line(self._outermost) if self._outermost else ""

    def before(self, tensor: Tensor) -> Any:
        return self._recorder.tensors.before(tensor)

    def run(self, call: Call, given: Mapping[str, Any], observer: trace.Observer) -> Any:
        self.trace.observer, self._outermost = observer, sys._getframe()
        self._arguments = {id(each) for each in tree_leaves(given) if isinstance(each, Tensor)}
        try:
            with (
                running.running(self._running),
                generators.recording_states.applied(),
                torch_distributions.checking_on_the_host.applied(),
                transformers.choosing_grouped_kernels.applied(),
                torch.autograd.set_multithreading_enabled(False),  # The observer follows this thread alone.
                trace.tracing(self.trace),
                self._running.function_mode,
                self._recorder.pushed(),
                observer.following(self.trace),
            ):
                result = call.function(given)
        finally:
            self._outermost = None
        self._returned = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        return result

    def count_operators(self) -> int:
        return len(self._recorder.tape.nodes)

    def compile(self) -> None:
        recorder = self._recorder
        recorder.wait_for_begun_calls()
        if any(getattr(each.tensor(), "grad_fn", None) for each in recorder.tensors.inputs):
            raise Unsupported(
                "gives an autograd history to a tensor from before the step. Detach what it adds"
            )
        for value, (tensor, first) in recorder.borrowed.items():
            if value in recorder.tape.written or content_of(tensor) != content_of(first):
                raise Unsupported("writes to a tensor that shares an array's memory. Copy it first")

    def rebound(self) -> Sequence[Tensor]:
        return self._recorder.tensors.rebound()

    def detach_if_spent(self, tensor: Tensor) -> None:
        if self._recorder.tensors.is_new(tensor):
            self._running.detach_spent([tensor])
            self._recorder.tensors.note_unrecorded(tensor, ())  # Its memory still tells its value.

    def output_of(self, tensor: Tensor, argument_ids: Container[int]) -> int:
        tape, value = self._recorder.tape, self._recorder.tensors.value_of(tensor)
        if value.base in self._recorder.borrowed:
            raise Unsupported("leaves a tensor that shares an array's memory. Copy it")
        if value.base in tape.inputs:  # A new object, and no view of a parameter in autograd's eyes.
            node = Node(torch.ops.aten.detach.default, (value,), results=tape.value(value.layout))
            tape.view(node, value)
            value = node.results
        elif self._recorder.tensors.is_all_of_its_base(value):
            value = value.base
        return self._results.setdefault(value, len(self._results))

    def graph(self, inputs: Inputs) -> Graph:
        recorder = self._recorder
        devices = {each.layout.device for each in recorder.tape.inputs}  # type: ignore[union-attr]
        if devices - {self._capturer.runtime.device}:
            raise Unsupported("uses a second device. Give each rank one")
        tape, found = recorder.tape, recorder.tensors.inputs
        tape.results = list(self._results)
        tape.arguments = {each.value for each in found if each.value and id(each.tensor()) in self._arguments}
        return NativeGraph(tape, recorder.tensors, inputs, self._capturer.owner)

    def launch(self) -> None:
        """The call has run. This lets go of what would keep its tensors alive until a full collection."""
        self._running.detach_spent(self._returned)
        self._running.roots.clear()
        self._returned.clear()
        self.trace.observer, self.trace.host_call = trace.Observer(), None
