"""A back end in one page, on plain CPU tensors. Its graph lists the torch functions that a step called.

It shows that `ddpx.capture` needs nothing of XLA, and lets the generated cases run where torch_xla cannot.
"""

import contextlib
import inspect
import itertools
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ddpx import trace
from ddpx.backend import Call, Step
from ddpx.capture.capturer import Capture, Capturer, Graph
from ddpx.capture.guards import Unsupported
from ddpx.capture.runner import Runner
from ddpx.compile_stats import CompileStats

__replay_scope__ = "trusted"

_READS = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "__format__",
}


class _Value(NamedTuple):
    """One of a graph's `inputs` or `scalars`, or a tensor that it has `made`."""

    among: str
    position: int


def _is_value(each):
    return isinstance(each, _Value)


class ToyGraph(Graph):
    def __init__(self, calls, outputs):
        self._calls, self._outputs, self.fingerprint = calls, outputs, repr((calls, outputs))

    def accepts(self, tensors):
        return True  # Running the same calls is right however the inputs overlap.

    def bind(self, tensors, scalars):
        return {"inputs": tensors, "scalars": scalars, "made": []}

    def run(self, bound):
        def look_up(each):
            return bound[each.among][each.position] if _is_value(each) else each

        for function, arguments in self._calls:
            args, kwargs = tree_map(look_up, arguments, is_leaf=_is_value)
            bound["made"] += filter(torch.is_tensor, tree_leaves(function(*args, **kwargs)))
        return [bound["made"][position] for position in self._outputs]


class ToyCapture(Capture, TorchFunctionMode):
    def __init__(self):
        self.trace = trace.Trace("cpu")
        self._calls, self._made, self._outputs, self._new = [], [], [], {}

    def line(self):
        return ""

    def before(self, tensor):
        return None if id(tensor) in self._new else tensor

    def run(self, call, given, observer):
        self.trace.observer = observer
        with trace.tracing(self.trace), self, observer.following(self.trace):
            return call.function(given)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in _READS:
            trace.prevent_replay("reads a value from the device")
        result, arguments = function(*args, **kwargs or {}), (args, kwargs or {})
        self._calls.append((function, tree_map(lambda each: each, arguments)))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if not any(tensor is each for each in tree_leaves(arguments)):
                self._new[id(tensor)] = len(self._made)
            self._made.append(tensor)
        return result

    def output_of(self, tensor, argument_ids):
        self._outputs.append(self._new[id(tensor)])
        return len(self._outputs) - 1

    def graph(self, inputs):
        scalars = {id(value): position for position, value in inputs.fed_scalars().items()}

        def name(each):
            if id(each) in self._new:
                return _Value("made", self._new[id(each)])
            if torch.is_tensor(each):
                return _Value("inputs", inputs.position_of(each))
            if not isinstance(each, int | float | str | slice | torch.dtype | None):
                raise Unsupported(f"gives torch a {type(each).__name__}")
            return _Value("scalars", scalars[id(each)]) if id(each) in scalars else each

        return ToyGraph([(function, tree_map(name, given)) for function, given in self._calls], self._outputs)


class ToyCapturer(Capturer):
    captures_host_draws = True

    def owns(self, tensor):
        return tensor.is_cpu

    def capture(self, call):
        return contextlib.nullcontext(ToyCapture())


def compile(function, replay="auto"):
    """As `ddpx.compile`, for positional arguments. The result has the step's `stats`."""
    stats, numbers = CompileStats(), itertools.count()
    runner = Runner(Step(name="toy step", stats=stats, roots={}, replay=replay), ToyCapturer())
    names = [*inspect.signature(function).parameters]

    def call_function(given):
        return trace.call(function, *given.values())

    def compiled(*args):
        arguments = dict(zip(names, args, strict=True))
        return runner.run(Call(function=call_function, arguments=arguments, number=next(numbers)))

    compiled.stats = stats
    return compiled
