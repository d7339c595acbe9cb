"""Layer, group and instance normalization. XLA:CPU makes several slow passes for each of their sums."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import call, differentiable_gradients, fill, like, supported
from ddpx.backends.xla.cpu_kernels.channels_last import from_last, to_last
from ddpx.backends.xla.runtime.overrides import Override, widen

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
    if not shape or x.shape[-len(shape) :] != shape or not _parameters_fit(x, shape, weight, bias):
        return NotImplemented
    return _LayerNorm.apply(x, weight, bias, shape, eps)


def _by_image(maps: Tensor) -> Tensor:
    return maps.movedim(1, -1).view(len(maps), -1, maps.shape[1])


def _group_means(sums: Tensor, groups: int, positions: int) -> Tensor:
    """From the sum of each image's channels, the mean of the group that each belongs to."""
    grouped = sums.view(len(sums), groups, -1)
    return (grouped.mean(2, keepdim=True) / positions).expand_as(grouped).reshape(sums.shape)


def _run_group(x: Tensor, mean: Tensor, inverse_std: Tensor, groups: int, eps: float) -> None:
    # ATen's own kernel for this layout takes E[x²] - E[x]², which cancels when the mean is large.
    x, mean = _by_image(x), mean.flatten(1)
    mean.copy_(_group_means(x.sum(1), groups, x.shape[1]))
    variance = _group_means((x - mean[:, None]).square_().sum(1), groups, x.shape[1])
    torch.rsqrt(variance + eps, out=inverse_std.flatten(1))


def _run_group_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> None:
    """The input's gradient is `inverse_std * (grad * weight - shift - slope * (x - mean))`."""
    mean, inverse_std, shift, slope, grad_weight, grad_bias, groups = rest
    grad, x, mean, inverse_std = _by_image(grad), _by_image(x), mean.flatten(1), inverse_std.flatten(1)
    sums, products = grad.sum(1), (x - mean[:, None]).mul_(grad).sum(1) * inverse_std
    fill([grad_weight, grad_bias], [products.sum(0), sums.sum(0)])
    for output, each in ((shift, sums), (slope, products * inverse_std)):
        output.flatten(1).copy_(_group_means(each if weight is None else each * weight, groups, x.shape[1]))


class _GroupNorm(torch.autograd.Function):
    """Kernels find the sums. XLA fuses the rest with the activation that follows."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
        statistic = ((len(x), *[1] * (x.dim() - 2), x.shape[1]), wide := widen(x.dtype))
        mean, inverse_std = call(_run_group, [x], [statistic] * 2, *options, maps=(1, 0))
        context.save_for_backward(x, weight, bias, mean, inverse_std)
        context.options = options
        out = (to_last(x).to(wide) - mean) * (inverse_std if weight is None else inverse_std * weight)
        return from_last((out if bias is None else out + bias).to(x.dtype))

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        x, weight, bias, mean, inverse_std = context.saved_tensors
        groups, eps = context.options

        def plain(x: Tensor, *parameters: Tensor | None) -> Tensor:
            weight, bias = (None if tensor is None else tensor.view(groups, -1, 1) for tensor in parameters)
            grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, -1)
            return _standardize(grouped, (2, 3), weight, bias, eps).reshape(x.shape).to(x.dtype)

        if torch.is_grad_enabled():
            return *differentiable_gradients(plain, (x, weight, bias), grad), None, None
        outputs = [like(mean), like(mean), *map(like, (weight, bias), context.needs_input_grad[1:])]
        inputs = [grad, x, weight, mean, inverse_std]
        shift, slope, *of_parameters = call(_run_group_backward, inputs, outputs, groups, maps=(2, 0))
        scaled = to_last(grad).to(mean.dtype) if weight is None else to_last(grad).to(mean.dtype) * weight
        grad_x = inverse_std * (scaled - shift - slope * (to_last(x).to(mean.dtype) - mean))
        return from_last(grad_x.to(x.dtype)), *of_parameters, None, None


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


def _instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    running_mean, running_var, uses_input, _, eps, _ = rest
    if running_mean is not None or running_var is not None or not uses_input or x.dim() < 3:
        return NotImplemented
    return _group_norm(x, x.shape[1], weight, bias, eps)


OVERRIDES = (
    Override(aten.instance_norm.default, "AutogradXLA", _instance_norm),
    Override(aten.layer_norm.default, "AutogradXLA", _layer_norm),
    Override(aten.group_norm.default, "AutogradXLA", _group_norm),
)
