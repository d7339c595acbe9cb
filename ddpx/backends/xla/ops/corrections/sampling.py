"""Samplers. Each draws uniform numbers in float32 or wider, and rounds only its result."""

from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.bad_values import Fault, require
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten


def _drawing_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _uniform(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=_drawing_type(dtype), device=lazy.device()).uniform_()


def _exponential(shape: Any, dtype: torch.dtype) -> Tensor:
    """Half a step off the uniform numbers' grid, so never 0: users take its logarithm."""
    drawn = _uniform(shape, dtype)
    return -torch.log1p(-(drawn + torch.finfo(drawn.dtype).eps / 2))


def _bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: Any = None) -> Tensor:
    """In half precision, torch_xla compares with a number of two bits: a dropout of 0.1 drops nothing."""
    chance = x if p is None else p
    if generator is not None:
        return NotImplemented
    if isinstance(chance, Tensor):
        require(Fault.BERNOULLI, (chance >= 0) & (chance <= 1))
        chance = chance.to(x.device, _drawing_type(chance.dtype))
    elif not 0 <= chance <= 1:
        raise RuntimeError(f"bernoulli expects p to be in [0, 1], but got p={chance}")
    return (_uniform(x.shape, getattr(chance, "dtype", x.dtype)) < chance).to(x.dtype)


def _bernoulli_in_place(x: Tensor, p: Tensor, *, generator: Any = None) -> Tensor:
    return NotImplemented if generator is not None else x.copy_(_bernoulli(x, p))


def _uniform_in_place(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Tensor:
    """Rounding to half precision would reach `high`."""
    if generator is not None or x.dtype not in (torch.bfloat16, torch.float16):
        return NotImplemented
    bounds = torch.tensor([high, low], dtype=x.dtype, device="cpu")
    wide = torch.empty_like(x, dtype=torch.float32).uniform_(low, high)
    return x.copy_(wide.clamp(max=torch.nextafter(*bounds).item()))


def _exponential_in_place(x: Tensor, rate: float = 1, *, generator: Any = None) -> Tensor:
    """torch_xla cuts off both tails at 1e-5, and gives infinities in half precision."""
    if generator is not None or not x.is_floating_point() or rate <= 0:
        return NotImplemented
    return x.copy_(_exponential(x.shape, x.dtype) / rate)


def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    """torch_xla sums the weights in their own type, where small ones vanish, and can draw a weight of 0."""
    is_valid = weights.is_floating_point() and weights.dim() in (1, 2) and weights.numel() > 0 and count > 0
    if generator is not None or not is_valid or (not replacement and count > weights.shape[-1]):
        return NotImplemented
    is_usable = (weights >= 0) & (weights < torch.inf) & (weights > 0).any(-1, keepdim=True)
    require(Fault.MULTINOMIAL, is_usable)
    wide = weights.to(_drawing_type(weights.dtype))
    if count == 1 or not replacement:
        scores = wide / _exponential(wide.shape, wide.dtype)
        return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
    # Rounding may make a running sum rise at a weight of 0.
    bounds = wide.cumsum(-1).masked_fill(wide == 0, 0).cummax(-1).values
    points = (1 - _uniform((*wide.shape[:-1], count), wide.dtype)) * bounds.amax(-1, keepdim=True)
    return (torch.unsqueeze_copy(bounds, -2) < torch.unsqueeze_copy(points, -1)).sum(-1)


def _normal(mean: Tensor | float, std: Tensor | float = 1, *, generator: Any = None) -> Tensor:
    """torch_xla does not broadcast the mean."""
    dtype = torch.result_type(mean, std)
    if generator is not None or not dtype.is_floating_point:
        return NotImplemented
    if isinstance(std, Tensor):
        require(Fault.DEVIATION, std >= 0)
    elif std < 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    noise = torch.empty(shape, dtype=_drawing_type(dtype), device=lazy.device()).normal_()
    return (noise * std + mean).to(tensors[0].dtype)


def _randperm(count: int, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """torch_xla copies the whole array at each swap, and ignores the seed. Keys this long rarely tie."""
    keys = torch.empty(count, dtype=torch.int64, device=lazy.device()).random_(2**62)
    return keys.argsort().to(dtype or torch.int64)


OVERRIDES = (
    Override(aten.bernoulli.default, "XLA", _bernoulli),
    Override(aten.bernoulli.p, "XLA", _bernoulli),
    Override(aten.bernoulli_.Tensor, "XLA", _bernoulli_in_place),
    Override(aten.uniform_.default, "XLA", _uniform_in_place),
    Override(aten.exponential_.default, "XLA", _exponential_in_place),
    Override(aten.multinomial.default, "XLA", _multinomial),
    *(
        Override(operator, "XLA", _normal)
        for operator in (aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
    ),
    Override(aten.randperm.default, "XLA", _randperm),
)
