"""Matrix products, which ATen's libraries compute faster than XLA:CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels import blas
from ddpx.backends.xla.cpu_kernels.call import call, like, multiplies_in, supported
from ddpx.backends.xla.runtime.overrides import Override, widen

aten = torch.ops.aten

# Below this many multiplications the call into Python costs more than the faster kernel saves.
_SMALLEST_PRODUCT = 2**21
# It changes no value: it says that XLA would cancel another transposition of this tensor.
_TRANSPOSED = "_is_a_transposition"


def _run_linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    _run_product(x.view(-1, x.shape[-1]), weight, bias, out.view(-1, out.shape[-1]), False, True)


def _run_linear_backward(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    grad = grad.view(-1, grad.shape[-1])
    if grad_bias is not None:
        torch.sum(grad, 0, out=grad_bias)
    if grad_weight is not None and x is not None:
        blas.multiply(grad.t(), x.view(-1, x.shape[-1]), grad_weight)
    if grad_x is not None and weight is not None:
        blas.multiply(grad, weight, grad_x.view(-1, grad_x.shape[-1]))


def _run_product(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor, *transposed: bool) -> None:
    left, right = left.mT if transposed[0] else left, right.mT if transposed[1] else right
    blas.multiply_and_add(left, right, bias, out)


def _with_bias(kernel: Any, operands: list[Tensor], bias: Tensor | None, shape: Any, *options: Any) -> Tensor:
    """The sum is rounded once. In float32, XLA fuses the bias into whatever reads the result."""
    dtype, columns = operands[0].dtype, shape[-1]
    counted = partial(call, kernel, flops=2 * operands[0].numel() * columns)
    if dtype != widen(dtype) and multiplies_in(dtype):
        return counted([*operands, bias], [(shape, dtype)], *options, widens=False)[0]
    (out,) = counted([*operands, None], [(shape, dtype if bias is None else widen(dtype))], *options)
    return out if bias is None else (out + bias).to(dtype)


class _Linear(torch.autograd.Function):
    """Taken whole, a linear layer needs none of the transposed copies that its three products would."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wanted = context.needs_input_grad
        # Only what the gradients need, as in eager PyTorch: the rest may be changed in place.
        context.save_for_backward(x if wanted[1] else None, weight if wanted[0] else None)
        context.specs = [like(tensor, wanted[i]) for i, tensor in enumerate((x, weight, bias))]
        return _with_bias(_run_linear, [x, weight], bias, (*x.shape[:-1], weight.shape[0]))

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        x, weight = context.saved_tensors
        if not torch.is_grad_enabled():
            widens = not multiplies_in(grad.dtype)
            flops = sum(2 * grad.numel() * each.shape[-1] for each in (x, weight) if each is not None)
            return tuple(
                call(_run_linear_backward, [grad, x, weight], context.specs, widens=widens, flops=flops)
            )
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            None if weight is None else grad @ weight,
            None if x is None else rows.t() @ x.reshape(-1, x.shape[-1]),
            rows.sum(0) if context.specs[2] else None,
        )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        not supported(x, weight, bias)
        or weight.shape[1:] != x.shape[-1:]
        or weight.dim() != 2
        or (bias is not None and bias.shape != weight.shape[:1])
        or x.numel() * weight.shape[0] < _SMALLEST_PRODUCT
    ):
        return NotImplemented
    return _Linear.apply(x, weight, bias)


def _worthwhile(dims: int, left: Tensor, right: Tensor) -> bool:
    return (
        supported(left, right)
        and left.dim() == right.dim() == dims
        and right.shape[:-1] == (*left.shape[:-2], left.shape[-1])
        and left.numel() * right.shape[-1] >= _SMALLEST_PRODUCT
    )


def _transpose(stock: Any, x: Tensor, *dims: int) -> Tensor:
    result = stock(x, *dims)
    if x.dim() >= 2 and {dim % x.dim() - x.dim() for dim in dims or (0, 1)} == {-1, -2}:
        setattr(result, _TRANSPOSED, True)
    return result


def _product(dims: int, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """BLAS reads a transposed matrix where it lies, and the gradients of a product are all of that kind."""
    if not _worthwhile(dims, left, right):
        return NotImplemented
    transposed = [hasattr(each, _TRANSPOSED) for each in (left, right)]
    operands = [torch.transpose_copy(e, -1, -2) if hasattr(e, _TRANSPOSED) else e for e in (left, right)]
    return _with_bias(_run_product, operands, bias, (*left.shape[:-1], right.shape[-1]), *transposed)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    shape = (*left.shape[:1], *right.shape[1:])
    if not supported(left, bias) or (beta, alpha) != (1, 1) or bias.shape not in (shape, shape[1:]):
        return NotImplemented
    return _product(2, left, right, bias)


OVERRIDES = (
    Override(aten.linear.default, "AutogradXLA", _linear),
    Override(aten.t_copy.default, "XLA", _transpose, takes_stock_kernel=True),
    Override(aten.transpose_copy.int, "XLA", _transpose, takes_stock_kernel=True),
    Override(aten.mm.default, "XLA", partial(_product, 2)),
    Override(aten.bmm.default, "XLA", partial(_product, 3)),
    Override(aten.addmm.default, "XLA", _addmm),
)
