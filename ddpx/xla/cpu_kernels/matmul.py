"""Matrix products, which ATen's BLAS computes about half again as fast as XLA:CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpx.xla.cpu_kernels.call import call, like, supported
from ddpx.xla.overrides import Override, widen

aten = torch.ops.aten

# Below this many multiplications the call into Python costs more than the faster kernel saves.
_SMALLEST_PRODUCT = 2**21


def _run_linear(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(x.view(-1, x.shape[-1]), weight.t(), out=out.view(-1, out.shape[-1]))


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
    if x is not None:
        torch.mm(grad.t(), x.view(-1, x.shape[-1]), out=grad_weight)
    if grad_x is not None and weight is not None:
        torch.mm(grad, weight, out=grad_x.view(-1, grad_x.shape[-1]))


def _run_product(left: Tensor, right: Tensor, out: Tensor) -> None:
    torch.matmul(left, right, out=out)


class _Linear(torch.autograd.Function):
    """Taken whole, a linear layer needs none of the transposed copies that its three products would."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wanted = context.needs_input_grad
        # Only what the gradients need, as in eager PyTorch: the rest may be changed in place.
        context.save_for_backward(x if wanted[1] else None, weight if wanted[0] else None)
        context.specs = [like(tensor, wanted[i]) for i, tensor in enumerate((x, weight, bias))]
        shape = (*x.shape[:-1], weight.shape[0])
        (out,) = call(_run_linear, [x, weight], [(shape, x.dtype if bias is None else widen(x.dtype))])
        # XLA fuses the bias into whatever reads the result.
        return out if bias is None else (out + bias).to(x.dtype)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        x, weight = context.saved_tensors
        if not torch.is_grad_enabled():
            return tuple(call(_run_linear_backward, [grad, x, weight], context.specs))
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


def _product(dims: int, left: Tensor, right: Tensor) -> Tensor:
    if not _worthwhile(dims, left, right):
        return NotImplemented
    return call(_run_product, [left, right], [((*left.shape[:-1], right.shape[-1]), left.dtype)])[0]


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if not _worthwhile(2, left, right) or not supported(left, bias) or (beta, alpha) != (1, 1):
        return NotImplemented
    shape = (left.shape[0], right.shape[1])
    if bias.shape not in (shape, shape[1:]):
        return NotImplemented
    (out,) = call(_run_product, [left, right], [(shape, widen(left.dtype))])
    return (out + bias).to(left.dtype)


OVERRIDES = (
    Override(aten.linear.default, "AutogradXLA", _linear),
    Override(aten.mm.default, "XLA", partial(_product, 2)),
    Override(aten.bmm.default, "XLA", partial(_product, 3)),
    Override(aten.addmm.default, "XLA", _addmm),
)
