"""Layer and group normalization. XLA:CPU makes several slow passes for each of their sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.xla.cpu_kernels.call import call, differentiable_gradients, fill, is_worth_a_call, like, supported
from ddpx.xla.overrides import Override, widen

aten = torch.ops.aten


def _run_layer(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> None:
    *outputs, shape, eps = rest
    fill(outputs, torch.native_layer_norm(x, shape, weight, bias, eps))


def _run_layer_backward(grad: Tensor, x: Tensor, *rest: Any) -> None:
    weight, bias, mean, inverse_std, *outputs, shape = rest
    wanted = [output is not None for output in outputs]
    backward = aten.native_layer_norm_backward.default
    fill(outputs, backward(grad, x, shape, mean, inverse_std, weight, bias, wanted))


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
        dims = len(options[0])
        statistic = ((*x.shape[:-dims], *[1] * dims), widen(x.dtype))
        out, *statistics = call(_run_layer, [x, weight, bias], [like(x), statistic, statistic], *options)
        context.save_for_backward(x, weight, bias, *statistics)
        context.options = options
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        saved = context.saved_tensors
        shape, eps = context.options

        def plain(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return _standardize(x, range(-len(shape), 0), weight, bias, eps).to(x.dtype)

        if torch.is_grad_enabled():
            return *differentiable_gradients(plain, saved[:3], grad), None, None
        outputs = [like(tensor, context.needs_input_grad[i]) for i, tensor in enumerate(saved[:3])]
        return *call(_run_layer_backward, [grad, *saved], outputs, shape), None, None


def _standardize(
    x: Tensor, dims: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    x = x.to(widen(x.dtype))
    x = x - x.mean(list(dims), keepdim=True)
    x = x * ((x * x).mean(list(dims), keepdim=True) + eps).rsqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _parameters_fit(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    """Half-precision inputs may come with float32 parameters, as they do under autocast."""
    return supported(x) and all(
        tensor is None
        or (supported(tensor) and tensor.shape == shape and tensor.dtype in (x.dtype, widen(x.dtype)))
        for tensor in parameters
    )


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    shape = tuple(shape)
    if (
        not is_worth_a_call(x)
        or not shape
        or x.shape[-len(shape) :] != shape
        or not _parameters_fit(x, shape, weight, bias)
    ):
        return NotImplemented
    return _LayerNorm.apply(x, weight, bias, shape, eps)


def _run_group(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> None:
    *outputs, groups, eps = rest
    fill(
        outputs,
        aten.native_group_norm.default(x, weight, bias, *x.shape[:2], math.prod(x.shape[2:]), groups, eps),
    )


def _run_group_backward(grad: Tensor, x: Tensor, *rest: Any) -> None:
    weight, mean, inverse_std, *outputs, groups = rest
    sizes = (*x.shape[:2], math.prod(x.shape[2:]), groups)
    # ATen shapes the bias's gradient after the weight.
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    wanted = [output is not None for output in outputs]
    fill(outputs, aten.native_group_norm_backward.default(grad, x, mean, inverse_std, weight, *sizes, wanted))


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
        statistic = ((x.shape[0], options[0]), widen(x.dtype))
        out, *statistics = call(_run_group, [x, weight, bias], [like(x), statistic, statistic], *options)
        context.save_for_backward(x, weight, bias, *statistics)
        context.options = options
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        x, weight, bias, *statistics = context.saved_tensors
        groups, eps = context.options

        def plain(x: Tensor, *parameters: Tensor | None) -> Tensor:
            weight, bias = (None if tensor is None else tensor.view(groups, -1, 1) for tensor in parameters)
            grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, -1)
            return _standardize(grouped, (2, 3), weight, bias, eps).reshape(x.shape).to(x.dtype)

        if torch.is_grad_enabled():
            return *differentiable_gradients(plain, (x, weight, bias), grad), None, None
        outputs = [like(tensor, context.needs_input_grad[i]) for i, tensor in enumerate((x, weight, bias))]
        return *call(_run_group_backward, [grad, x, weight, *statistics], outputs, groups), None, None


def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if x.dim() < 2 or groups < 1 or x.shape[1] % groups or not _parameters_fit(x, x.shape[1:2], weight, bias):
        return NotImplemented
    return _GroupNorm.apply(x, weight, bias, groups, eps)


OVERRIDES = (
    Override(aten.layer_norm.default, "AutogradXLA", _layer_norm),
    Override(aten.group_norm.default, "AutogradXLA", _group_norm),
)
