"""Products and convolutions on an accelerator, each at the precision that its type calls for.

torch_xla has one setting for all. It leaves the gradients of convolutions out of it, so float32 ones run in
bfloat16 or TF32. It also applies it to bfloat16, for which a GPU then uses no fused kernel.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_op_registry as registry
from torch import Tensor

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.overrides import Override, register, widen
from ddpx.patches import Changes, Span, patch

aten = torch.ops.aten
_TYPES = {torch.float64: "f64", torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


class _Geometry(NamedTuple):
    """Of a plain convolution from the larger map to the smaller. A transposed one goes the other way."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    larger: Sequence[int]
    smaller: Sequence[int]
    kernel: Sequence[int]

    def axes(self) -> list[tuple[int, int, int, int]]:
        """For each: the padding, and the lengths of the larger map, the spread smaller one and the kernel."""
        return [
            (padding, larger, (smaller - 1) * stride + 1, (kernel - 1) * dilation + 1)
            for stride, padding, dilation, larger, smaller, kernel in zip(*self[:3], *self[4:], strict=True)
        ]

    def padding_for_every_window(self) -> list[tuple[int, int]]:
        return [(pad, spread + kernel - 1 - larger - pad) for pad, larger, spread, kernel in self.axes()]


def _convolve(left: xb.Op, right: xb.Op, batch: int, kernel_input: int, **options: Any) -> xb.Op:
    """`batch` and `kernel_input` say which of the first two dimensions is which."""
    spatial = tuple(range(2, len(options["padding"]) + 2))
    ones = (1,) * len(spatial)
    options = {"window_strides": ones, "lhs_dilation": ones} | options
    return left.conv_general_dilated(
        right,
        input_batch_dimension=batch,
        input_feature_dimension=1 - batch,
        output_batch_dimension=batch,
        output_feature_dimension=1 - batch,
        kernel_input_feature_dimension=kernel_input,
        kernel_output_feature_dimension=1 - kernel_input,
        input_spatial_dimensions=spatial,
        kernel_spatial_dimensions=spatial,
        output_spatial_dimensions=spatial,
        **{name: tuple(value) if isinstance(value, list) else value for name, value in options.items()},
    )


def _to_smaller(larger: xb.Op, weight: xb.Op, of: _Geometry, precision: str) -> xb.Op:
    # Even padding is cuDNN's own. It fits unless a transposed convolution's output_padding adds a window.
    needed = of.padding_for_every_window()
    padding = [
        (low, low if low - high < stride else high)
        for (low, high), stride in zip(needed, of.stride, strict=True)
    ]
    options = {"window_strides": of.stride, "rhs_dilation": of.dilation, "feature_group_count": of.groups}
    return _convolve(larger, weight, 0, 1, padding=padding, precision_config=precision, **options)


def _to_larger(smaller: xb.Op, weight: xb.Op, of: _Geometry, precision: str) -> xb.Op:
    outputs, inputs, *kernel = weight.shape().sizes
    if of.groups > 1:
        by_group = weight.reshape((of.groups, outputs // of.groups, inputs, *kernel))
        swapped = by_group.transpose((1, 0, *range(2, len(kernel) + 3)))
        weight = swapped.reshape((outputs // of.groups, of.groups * inputs, *kernel))
    padding = [(kernel - 1 - pad, larger - spread + pad) for pad, larger, spread, kernel in of.axes()]
    options = {"lhs_dilation": of.stride, "rhs_dilation": of.dilation, "feature_group_count": of.groups}
    flipped = weight.rev(tuple(range(2, len(kernel) + 2)))
    return _convolve(smaller, flipped, 0, 0, padding=padding, precision_config=precision, **options)


def _to_weight(larger: xb.Op, smaller: xb.Op, of: _Geometry, precision: str) -> xb.Op:
    options = {"window_strides": of.dilation, "rhs_dilation": of.stride, "batch_group_count": of.groups}
    padding = of.padding_for_every_window()
    return _convolve(larger, smaller, 1, 0, padding=padding, precision_config=precision, **options)


def _build(left: xb.Op, right: xb.Op, function: Any, of: _Geometry, precision: str, dtype: str) -> xb.Op:
    # Some lowerings leave a wider type in the graph than torch believes.
    return function(left.cast(dtype), right.cast(dtype), of, precision)


_operator = registry.register("ddpx_product", _build)


def _traced(function: Any, left: Tensor, right: Tensor, of: _Geometry) -> Tensor:
    precision = "default" if _is_half(left) else lazy.matmul_precision()
    options = {"function": function, "of": of, "precision": precision, "dtype": _TYPES[left.dtype]}
    return lazy.bare(_operator(left, right, **options))


def _is_half(tensor: Tensor) -> bool:
    return widen(tensor.dtype) != tensor.dtype


def _are_alike(*tensors: Tensor) -> bool:
    """Whether ddpx lowers this product. torch_xla computes or refuses any other."""
    dtype = tensors[0].dtype
    return dtype in _TYPES and all(lazy.on_device(t) and t.dtype == dtype and t.numel() for t in tensors)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, is_transposed, output_padding, groups = options
    if not _are_alike(x, weight):
        return NotImplemented
    given, kernel = tuple(x.shape[2:]), tuple(weight.shape[2:])
    reach = [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    axes = zip(given, stride, reach, output_padding, strict=True)
    made = [(n - 1) * s + r + extra if is_transposed else (n - r) // s + 1 for n, s, r, extra in axes]
    larger, smaller = (made, given) if is_transposed else (given, made)
    of = _Geometry(stride, padding, dilation, groups, larger, smaller, kernel)
    result = _traced(_to_larger if is_transposed else _to_smaller, x, weight, of)
    return result if bias is None else result + torch.view_copy(bias, (-1, *[1] * len(kernel)))


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    stride, padding, dilation, is_transposed, _, groups, wanted = options
    if not _are_alike(grad, x, weight):
        return NotImplemented
    larger, smaller = (grad, x) if is_transposed else (x, grad)
    of = _Geometry(
        stride, padding, dilation, groups, *(tuple(t.shape[2:]) for t in (larger, smaller, weight))
    )
    return (
        _traced(_to_smaller if is_transposed else _to_larger, grad, weight, of) if wanted[0] else None,
        _traced(_to_weight, larger, smaller, of) if wanted[1] else None,
        grad.to(widen(grad.dtype)).sum((0, *range(2, grad.dim()))).to(grad.dtype) if wanted[2] else None,
    )


def _product(dimensions: int, left: Tensor, right: Tensor) -> Tensor:
    fits = left.dim() == right.dim() == dimensions and right.shape[:-1] == (*left.shape[:-2], left.shape[-1])
    if not (fits and _is_half(left) and _are_alike(left, right)):
        return NotImplemented
    return lazy.product_at_default_precision(left, right)


def _with_bias(
    dimensions: int, bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if bias.dtype != left.dtype or (product := _product(dimensions, left, right)) is NotImplemented:
        return NotImplemented
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@patch(
    "Products and convolutions, on accelerators",
    Span.PROCESS,
    "torch_xla's are inexact in float32, and slow in bfloat16. The tensors outlive a run",
)
def by_type(changes: Changes) -> None:
    kernels: dict[Any, Any] = {
        aten.convolution_overrideable: _convolution,
        aten.convolution_backward_overrideable: _convolution_backward,
        aten.mm: partial(_product, 2),
        aten.bmm: partial(_product, 3),
        aten.addmm: partial(_with_bias, 2),
        aten.baddbmm: partial(_with_bias, 3),
    }
    overrides = [Override(operator.default, "XLA", kernel) for operator, kernel in kernels.items()]
    changes.callback(register(overrides)._destroy)
