"""Activation functions and their gradients."""

from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.runtime.overrides import Override, widen

aten = torch.ops.aten


def _elu(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Tensor:
    """torch_xla takes the input for the result, so ELU, SELU and CELU get wrong gradients below zero."""
    wide = x.to(widen(x.dtype))
    slope = (
        wide + alpha * scale if is_result else (wide * input_scale).exp() * (alpha * scale)
    ) * input_scale
    return torch.where(x <= 0, grad * slope, grad * scale).to(grad.dtype)


# In the next three, torch_xla takes the slope from the other side of a corner. Exact zeros are common.
def _hardtanh(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return grad.masked_fill((x <= low) | (x >= high), 0)


def _hardsigmoid(grad: Tensor, x: Tensor) -> Tensor:
    return (grad / 6).masked_fill(x.abs() >= 3, 0)


def _hardswish(grad: Tensor, x: Tensor) -> Tensor:
    inside = (grad * (x.to(widen(x.dtype)) / 3 + 0.5)).to(grad.dtype)
    return torch.where(x < 3, inside, grad).masked_fill(x <= -3, 0)


def _glu(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    """torch_xla has no lowering, and would cause a graph break."""
    half, wide = x.shape[dim] // 2, x.to(widen(x.dtype))
    value, gate = torch.slice_copy(wide, dim, 0, half), torch.slice_copy(wide, dim, half).sigmoid()
    return torch.cat([grad * gate, grad * value * gate * (1 - gate)], dim).to(x.dtype)


def _log_sigmoid(stock: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """torch_xla gives NaN for a masked logit."""
    out, buffer = stock(x)
    return torch.where(x == -torch.inf, x, out), buffer


def _log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return (grad * (-x.to(widen(x.dtype))).sigmoid()).to(grad.dtype)


def _softshrink(stock: Any, x: Tensor, *options: Any) -> Tensor:
    """torch_xla turns a NaN into 0."""
    return torch.where(x.isnan(), x, stock(x, *options))


OVERRIDES = (
    Override(aten.log_sigmoid_forward.default, "XLA", _log_sigmoid, takes_stock_kernel=True),
    Override(aten.log_sigmoid_backward.default, "XLA", _log_sigmoid_backward),
    Override(aten.softshrink.default, "XLA", _softshrink, takes_stock_kernel=True),
    Override(aten.elu_backward.default, "XLA", _elu),
    Override(aten.hardtanh_backward.default, "XLA", _hardtanh),
    Override(aten.hardsigmoid_backward.default, "XLA", _hardsigmoid),
    Override(aten.hardswish_backward.default, "XLA", _hardswish),
    Override(aten.glu_backward.default, "XLA", _glu),
)
