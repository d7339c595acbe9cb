"""The operators of mixture-of-experts layers, which torch_xla lacks, with shapes that ignore the routing."""

import math
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.ops.corrections.value_checks import unchecked
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten
# Each value is compared with each bin.
_MOST_COMPARISONS = 2**28


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply the rows before `ends[0]` by `weights[0]`, those up to `ends[1]` by `weights[1]`, and so on.

    Each group is padded to whole blocks, and each block meets one matrix. Blocks are as long as an average
    group, so there are at most twice as many as groups, however uneven those are.
    """
    count, groups = len(rows), len(weights)
    length = math.ceil(count / groups)
    blocks = min(count, (count + groups * (length - 1)) // length)

    def steps(size: int) -> Tensor:
        return torch.arange(size, device=rows.device)

    def group_of(places: Tensor, limits: Tensor) -> Tensor:
        return (places[:, None] >= limits[:-1]).sum(1) if groups > 1 else torch.zeros_like(places)

    with unchecked(), torch.autocast("xla", enabled=False):
        ends = ends.long()
        starts = torch.cat([ends.new_zeros(1), ends])[:-1]
        spans = (ends - starts + (length - 1)) // length
        block_ends = spans.cumsum(0)
        shifts = (block_ends - spans) * length - starts
        owners = group_of(steps(blocks), block_ends)
        sources = steps(blocks * length).view(blocks, length) - shifts[owners, None]
        padded = torch.where((sources < ends[owners, None])[..., None], rows[sources.clamp(max=count - 1)], 0)
        products = torch.bmm(padded, weights[owners]).flatten(0, 1)
        places = steps(count) + shifts[group_of(steps(count), ends)]
        # Rows after the last group belong to none.
        return torch.where(steps(count)[:, None] < ends[-1], products[places.clamp(max=len(products) - 1)], 0)


def is_by_rows(rows: Tensor, weights: Tensor, ends: Tensor | None, bias: Any, out_dtype: Any) -> bool:
    """Whether a call of `_grouped_mm` is of the form that expert layers use."""
    return (
        ends is not None
        and bias is None
        and (rows.dim(), weights.dim()) == (2, 3)
        and (*ends.shape, rows.shape[1]) == weights.shape[:2]
        and rows.dtype == weights.dtype == (out_dtype or rows.dtype)
        and rows.numel() * weights.numel() > 0
    )


def _grouped_mm(
    rows: Tensor, weights: Tensor, ends: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    if not is_by_rows(rows, weights, ends, bias, out_dtype):
        return NotImplemented
    return grouped_product(rows, weights, ends)


def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Takes integers too, as on CUDA: libraries pass those on any device that is not a CPU."""
    if not (-math.inf < low < high < math.inf and 0 < x.numel() * bins <= _MOST_COMPARISONS):
        if x.is_floating_point():
            return NotImplemented
        return torch.histc(x.double(), bins, low, high).to(x.dtype)
    values = x.detach().reshape(-1, 1)
    if x.is_floating_point() or low % 1 or high % 1:
        values = values if x.dtype == torch.float64 else values.float()
        places = ((values - low) * bins / (high - low)).long()
    else:
        values = values.long()
        places = (values - int(low)) * bins // int(high - low)
    is_in = places.clamp(max=bins - 1) == torch.arange(bins, device=x.device)
    return (is_in & (values >= low) & (values <= high)).sum(0).to(x.dtype)


OVERRIDES = (
    Override(aten._grouped_mm.default, "AutogradXLA", _grouped_mm),
    Override(aten.histc.default, "AutogradXLA", _histc),
)
