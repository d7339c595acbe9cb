"""LSTM, GRU and plain RNN layers. Unrolled over time, they take XLA:CPU minutes to compile."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import call, differentiable_gradients, fill, like, supported
from ddpx.backends.xla.runtime.overrides import Override
from ddpx.flops import of_recurrence

aten = torch.ops.aten


class _Layer(NamedTuple):
    """One layer, in one or both directions. Its tensors are the input, the states and the weights."""

    name: str
    states: int
    has_biases: bool
    bidirectional: bool
    batch_first: bool

    def run(self, tensors: Sequence[Tensor], unrolled: bool = False) -> Sequence[Tensor]:
        x, states, weights = tensors[0], tensors[1 : 1 + self.states], tensors[1 + self.states :]
        operator = getattr(aten, self.name).input
        options = (self.has_biases, 1, 0.0, torch.is_grad_enabled(), self.bidirectional, self.batch_first)
        if unrolled:  # `decompose` would take torch's Python version, whose states have other shapes.
            operator = partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd)
        return operator(x, states if self.name == "lstm" else states[0], weights, *options)


def _run_forward(*arguments: Any) -> None:
    *tensors, layer = arguments
    with torch.no_grad():
        fill(tensors[-1 - layer.states :], layer.run(tensors[: -1 - layer.states]))


def _run_backward(*arguments: Any) -> None:
    """Runs the forward pass again, since ATen keeps what it saves for these in forms of its own."""
    *tensors, layer = arguments
    grads, rest = tensors[: 1 + layer.states], tensors[1 + layer.states :]
    inputs, outputs = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    wanted = [i for i, output in enumerate(outputs) if output is not None]
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_(i in wanted) for i, tensor in enumerate(inputs)]
        found = torch.autograd.grad(layer.run(inputs), [inputs[i] for i in wanted], grads)
    fill([outputs[i] for i in wanted], found)


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: _Layer, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.save_for_backward(*tensors)
        context.layer = layer
        x, states = tensors[0], tensors[1 : 1 + layer.states]
        shape = (*x.shape[:2], len(states[0]) * states[0].shape[2])
        return tuple(
            call(
                _run_forward,
                tensors,
                [(shape, x.dtype), *map(like, states)],
                layer,
                flops=of_recurrence(tensors[0], tensors),
            )
        )

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        tensors, layer = context.saved_tensors, context.layer
        if torch.is_grad_enabled():
            return None, *differentiable_gradients(lambda *given: layer.run(given, True), tensors, grads)
        outputs = list(map(like, tensors, context.needs_input_grad[1:]))
        return None, *call(
            _run_backward, [*grads, *tensors], outputs, layer, flops=2 * of_recurrence(tensors[0], tensors)
        )


def _recurrent(name: str, x: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    states = list(hidden) if name == "lstm" else [hidden]
    if torch.is_autocast_enabled("xla") and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype("xla")
        x, states, weights = x.to(dtype), [t.to(dtype) for t in states], [t.to(dtype) for t in weights]
    directions, each = 1 + bidirectional, len(weights) // layers
    if not supported(x, *states, *weights) or x.dim() != 3 or len(states[0]) != layers * directions:
        return NotImplemented
    layer, finals = _Layer(name, len(states), has_biases, bidirectional, batch_first), []
    for i in range(layers):
        x = torch.dropout(x, dropout, training) if i else x
        own_states = (state[i * directions : (i + 1) * directions] for state in states)
        x, *final = _Recurrent.apply(layer, x, *own_states, *weights[i * each : (i + 1) * each])
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


OVERRIDES = tuple(
    Override(getattr(aten, name).input, "AutogradXLA", partial(_recurrent, name))
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
)
