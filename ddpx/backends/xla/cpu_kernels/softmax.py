"""Softmax, log-softmax and the negative log-likelihood, which XLA computes through a one-hot matrix."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import call, fill, like, supported
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten

# Below this many elements the call into Python costs more than the faster kernel saves.
_SMALLEST = 2**15


def _run_forward(x: Tensor, out: Tensor, name: str, dim: int) -> None:
    getattr(aten, name).out(x, dim, False, out=out)


def _run_backward(grad: Tensor, out: Tensor, grad_x: Tensor, name: str, dim: int) -> None:
    result = "out" if "log" in name else "grad_input"
    getattr(aten, name).out(grad, out, dim, out.dtype, **{result: grad_x})


def _forward(name: str, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if half_to_float or not supported(x) or x.numel() < _SMALLEST or not -x.dim() <= dim < x.dim():
        return NotImplemented
    return call(_run_forward, [x], [like(x)], name, dim)[0]


def _backward(name: str, grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    if dtype != grad.dtype or not supported(grad, out) or grad.numel() < _SMALLEST:
        return NotImplemented
    return call(_run_backward, [grad, out], [like(grad)], name, dim)[0]


def _run_loss(x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> None:
    *outputs, reduction, ignore_index = rest
    fill(outputs, aten.nll_loss_forward.default(x, target, weight, reduction, ignore_index))


def _run_loss_backward(grad: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> None:
    grad_x, reduction, ignore_index = rest
    counted = target[target != ignore_index]
    total_weight = grad.new_tensor(len(counted)) if weight is None else weight[counted].sum()
    # Of its second argument the kernel reads only the shape.
    aten.nll_loss_backward.grad_input(
        grad, grad_x, target, weight, reduction, ignore_index, total_weight, grad_input=grad_x
    )


def _loss_fits(x: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    return (
        supported(x, weight)
        and x.dim() == 2
        and x.numel() >= _SMALLEST
        and target.device.type == "xla"
        and (target.shape, target.dtype) == (x.shape[:1], torch.int64)
        and (weight is None or weight.shape == x.shape[1:])
    )


def _loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    if not _loss_fits(x, target, weight):
        return NotImplemented
    outputs = [(() if reduction else target.shape, x.dtype), ((), x.dtype)]
    return tuple(call(_run_loss, [x, target, weight], outputs, reduction, ignore_index))


def _loss_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    reduction, ignore_index, _ = rest
    if not _loss_fits(x, target, weight):
        return NotImplemented
    # The saved total weight is rounded to the loss's type, and is a mere 1 if XLA ran the forward pass.
    return call(_run_loss_backward, [grad, target, weight], [like(x)], reduction, ignore_index)[0]


OVERRIDES = (
    *(
        Override(getattr(aten, name).default, "XLA", partial(kernel, name))
        for stem in ("_softmax", "_log_softmax")
        for name, kernel in ((stem, _forward), (f"{stem}_backward_data", _backward))
    ),
    Override(aten.nll_loss_forward.default, "XLA", _loss),
    Override(aten.nll_loss_backward.default, "XLA", _loss_backward),
)
