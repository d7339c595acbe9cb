"""Single operators that torch_xla gets wrong for some arguments."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.overrides import Override
from ddpx.errors import DDPXError

aten = torch.ops.aten


def _baddbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """With `beta=0`, eager PyTorch does not read `bias`, which may hold NaN."""
    return torch.bmm(left, right) * alpha if beta == 0 else NotImplemented


def _native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """torch_xla's mask is already scaled, so the gradient is scaled twice."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _huber_loss(x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    """torch_xla has no lowering, and would cause a graph break."""
    return aten.smooth_l1_loss(x, target, reduction, delta) * delta if delta > 0 else NotImplemented


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """ATen picks a fused kernel, which torch_xla lacks. That one computes in float32 at least."""
    wide = direction.to(torch.promote_types(direction.dtype, torch.float32))
    scaled = wide * (length / torch.norm_except_dim(wide, 2, dim))
    return scaled.to(torch.result_type(direction, length))


def _set(x: Tensor, source: Tensor) -> Tensor:
    """torch's own forbids any later write to either. `register_parametrization` calls it on a parameter."""
    if torch.is_grad_enabled() and (x.requires_grad or source.requires_grad):
        return NotImplemented
    if x.dtype != source.dtype or x.device != source.device:
        return NotImplemented
    x.data = source
    torch.autograd.graph.increment_version(x)
    return x


def _vdot(x: Tensor, y: Tensor) -> Tensor:
    """Spectral norm uses it, and torch_xla has no lowering."""
    return NotImplemented if x.is_complex() else torch.dot(x, y)


def _pack_padded_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """torch_xla puts the batch sizes on the device, where recurrent layers cannot read them."""
    rows = torch.arange(x.shape[0] * x.shape[1], device="cpu").view(x.shape[:2])
    kept, batch_sizes = aten._pack_padded_sequence(rows, lengths, batch_first)
    return x.flatten(0, 1).index_select(0, kept.to(x.device)), batch_sizes


def _nll_loss(x: Tensor, target: Tensor, *options: Any) -> Tensor:
    """torch_xla crashes on a sample with no batch dimension."""
    return aten.nll_loss(x[None], target.reshape(1), *options).reshape(()) if x.dim() == 1 else NotImplemented


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Asked for the first two dimensions, torch_xla takes the last two."""
    if x.dim() <= 2 or (dim1 % x.dim(), dim2 % x.dim()) != (0, 1):
        return NotImplemented
    return torch.diagonal_copy(x, -offset, 1, 0)


def _diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if x.dim() <= 2 or (dim1 % x.dim(), dim2 % x.dim()) != (0, 1):
        return NotImplemented
    return torch.diagonal_scatter(x, values, -offset, 1, 0)


def _chunk_cat(*args: Any) -> Tensor:
    """ATen's version builds on views, which torch_xla gets wrong below functionalization."""
    return get_decompositions([aten._chunk_cat])[aten._chunk_cat.default](*args)


def _clamp_by_tensor(bound: Any, x: Tensor, limit: Tensor) -> Tensor:
    """torch_xla does not broadcast between ranks here."""
    return bound(x, limit)


def _as_strided_scatter(x: Tensor, values: Tensor, *geometry: Any) -> Tensor:
    """torch_xla takes any view whose smallest stride is 1 for a dense one."""
    places = torch.arange(x.numel(), device="cpu").as_strided(*geometry).flatten().to(x.device)
    flat = torch.index_put(torch.view_copy(x, [x.numel()]), [places], torch.view_copy(values, places.shape))
    return torch.view_copy(flat, x.shape)


def _inverse(stock: Any, x: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """torch_xla's `info` is 0, and of the wrong shape, so a singular matrix passes."""
    inverse, info = stock(x, **options)
    if info.shape == x.shape[:-2]:
        return inverse, info
    is_singular = aten.any.dims(~inverse.isfinite(), [-2, -1]) & ~aten.any.dims(~x.isfinite(), [-2, -1])
    return inverse, is_singular.int()


def _polygamma_in_place(x: Tensor, order: int) -> Tensor:
    return x.copy_(x.clone().polygamma(order))


def _tensor_split(x: Tensor, places: Tensor, dim: int = 0) -> Any:
    """The places decide the results' shapes, so they must be read."""
    return torch.tensor_split(x, places.cpu(), dim) if lazy.on_device(places) else NotImplemented


def _refuse(reason: str, *_: Any, **__: Any) -> None:
    raise DDPXError(f"{reason} Move the tensor to the CPU first.")


# torch_xla gives these a kernel but no derivative, and autograd warns at every backward pass.
_COMPOSITE = (
    aten.selu.default,
    aten.selu_.default,
    aten.kl_div.default,
    aten.std.default,
    aten.std.dim,
    aten.diag.default,
    # And these a derivative that has none itself, so a second one is silently 0.
    aten.einsum.default,
    aten.max_pool2d.default,
    aten.max_pool3d.default,
)

OVERRIDES = (
    *(Override(operator, "AutogradXLA", operator.decompose) for operator in _COMPOSITE),
    Override(aten._chunk_cat.default, "AutogradXLA", _chunk_cat),
    Override(aten.baddbmm.default, "XLA", _baddbmm),
    Override(aten.native_dropout.default, "XLA", _native_dropout),
    Override(aten._pack_padded_sequence.default, "AutogradXLA", _pack_padded_sequence),
    Override(aten.diagonal_copy.default, "XLA", _diagonal),
    Override(aten.diagonal_scatter.default, "XLA", _diagonal_scatter),
    Override(aten.clamp_min.Tensor, "XLA", partial(_clamp_by_tensor, torch.maximum)),
    Override(aten.clamp_max.Tensor, "XLA", partial(_clamp_by_tensor, torch.minimum)),
    Override(aten.as_strided_scatter.default, "XLA", _as_strided_scatter),
    Override(aten.linalg_inv_ex.default, "XLA", _inverse, takes_stock_kernel=True),
    Override(aten.polygamma_.default, "AutogradXLA", _polygamma_in_place),
    Override(aten.tensor_split.tensor_indices_or_sections, "AutogradXLA", _tensor_split),
    Override(aten.hash_tensor.default, "XLA", partial(_refuse, "torch_xla has no uint64 for hash_tensor.")),
    *(
        Override(operator, "XLA", partial(_refuse, "XLA has no sparse tensors."))
        for operator in (aten._to_sparse.default, aten._to_sparse.sparse_dim)
    ),
    Override(aten.nll_loss.default, "AutogradXLA", _nll_loss),
    Override(aten.huber_loss.default, "AutogradXLA", _huber_loss),
    Override(aten._weight_norm.default, "AutogradXLA", _weight_norm),
    Override(aten.set_.source_Tensor, "AutogradXLA", _set),
    Override(aten.vdot.default, "AutogradXLA", _vdot),
)
