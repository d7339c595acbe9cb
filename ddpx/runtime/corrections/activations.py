"""Gradients of activation functions."""

import torch
from torch import Tensor

from ddpx.runtime.overrides import Override, widen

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
    """torch_xla has no lowering, and would cut the graph."""
    half, wide = x.shape[dim] // 2, x.to(widen(x.dtype))
    value, gate = torch.slice_copy(wide, dim, 0, half), torch.slice_copy(wide, dim, half).sigmoid()
    return torch.cat([grad * gate, grad * value * gate * (1 - gate)], dim).to(x.dtype)


OVERRIDES = (
    Override(aten.elu_backward.default, "XLA", _elu),
    Override(aten.hardtanh_backward.default, "XLA", _hardtanh),
    Override(aten.hardsigmoid_backward.default, "XLA", _hardsigmoid),
    Override(aten.hardswish_backward.default, "XLA", _hardswish),
    Override(aten.glu_backward.default, "XLA", _glu),
)
