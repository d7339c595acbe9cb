"""Single operators that torch_xla gets wrong for some arguments."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from ddpx.runtime.overrides import Override, widen

aten = torch.ops.aten


def _norm(
    x: Tensor, p: float | None = 2, dim: Sequence[int] = (), keepdim: bool = False, **options: Any
) -> Tensor:
    """torch_xla's `norm` is 1 for an infinite order."""
    if p is None or not math.isinf(p):
        return NotImplemented
    return torch.linalg.vector_norm(x, p, dim or None, keepdim, **options)


def _mean(operator: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    """torch_xla rounds the count to half precision: a mean of ones can be 1.008, or NaN in float16."""
    dtype = dtype or x.dtype
    if widen(dtype) == dtype:
        return NotImplemented
    return operator(x.to(torch.float32), *args).to(dtype)


def _baddbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """With `beta=0`, eager PyTorch does not read `bias`, which may hold NaN."""
    return torch.bmm(left, right) * alpha if beta == 0 else NotImplemented


def _native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """torch_xla's mask is already scaled, so the gradient is scaled twice."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _interpolate(operator: Any, first_scale: int, x: Tensor, size: Sequence[int], *options: Any) -> Tensor:
    """torch_xla works out the scale from the sizes, which is another one if the size was rounded."""
    scales = zip(options[first_scale:], x.shape[2:], size, strict=False)
    if not x.is_floating_point() or all(not scale or scale * old == new for scale, old, new in scales):
        return NotImplemented
    return get_decompositions([operator])[operator](x, size, *options)


def _huber_loss(x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    """torch_xla has no lowering, and would cut the graph."""
    return aten.smooth_l1_loss(x, target, reduction, delta) * delta if delta > 0 else NotImplemented


def _pack_padded_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """torch_xla puts the batch sizes on the device, where recurrent layers cannot read them."""
    rows = torch.arange(x.shape[0] * x.shape[1], device="cpu").view(x.shape[:2])
    kept, batch_sizes = aten._pack_padded_sequence(rows, lengths, batch_first)
    return x.flatten(0, 1).index_select(0, kept.to(x.device)), batch_sizes


# torch_xla gives these a kernel but no derivative, and autograd warns at every backward pass.
_COMPOSITE = (
    aten.selu.default,
    aten.selu_.default,
    aten.kl_div.default,
    aten.std.default,
    aten.std.dim,
    aten.diag.default,
)

OVERRIDES = (
    *(Override(operator, "AutogradXLA", operator.decompose) for operator in _COMPOSITE),
    *(
        Override(getattr(aten.norm, overload), "XLA", _norm)
        for overload in ("Scalar", "ScalarOpt_dtype", "ScalarOpt_dim", "ScalarOpt_dim_dtype")
    ),
    *(Override(operator, "XLA", partial(_mean, operator)) for operator in (aten.mean.default, aten.mean.dim)),
    *(
        Override(operator, "AutogradXLA", partial(_interpolate, operator, first_scale))
        for operator, first_scale in (
            (aten.upsample_nearest2d.default, 0),
            (aten.upsample_bilinear2d.default, 1),
        )
    ),
    Override(aten.baddbmm.default, "XLA", _baddbmm),
    Override(aten.native_dropout.default, "XLA", _native_dropout),
    Override(aten._pack_padded_sequence.default, "AutogradXLA", _pack_padded_sequence),
    Override(aten.huber_loss.default, "AutogradXLA", _huber_loss),
)
