"""Scaled dot-product attention in memory that is linear in the sequence, for devices with no kernel of ours.

It takes a block of queries at a time. The backward pass computes each block's weights again, so none is kept.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.backends.xla.runtime import generator, lazy
from ddpx.backends.xla.runtime.overrides import Override, register
from ddpx.patches import Changes, Span, patch

aten = torch.ops.aten
QUERIES_AT_A_TIME = 1024


class _Options(NamedTuple):
    dropout: float
    is_causal: bool
    scale: float


def _block(start: int, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: _Options) -> Tensor:
    """`query` holds the rows from `start` on. The heads that share a key are taken as more rows."""
    rows, wide = query.shape[-2], torch.promote_types(query.dtype, torch.float32)
    keys = min(start + rows, key.shape[-2]) if options.is_causal else key.shape[-2]
    key, value, shape = key[..., :keys, :], value[..., :keys, :], (*query.shape[:-1], -1)
    grouped = (*key.shape[:-2], -1)
    scores = (query.reshape(*grouped, query.shape[-1]) @ key.mT).view(shape).to(wide) * options.scale
    if options.is_causal:
        mask = torch.ones(rows, keys, dtype=torch.bool, device=query.device).tril(start)
    elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
        mask = mask[..., start : start + rows, :]
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1) if options.is_causal or mask is None else aten._safe_softmax(scores, -1)
    weights = torch.dropout(weights, options.dropout, True) if options.dropout else weights
    return (weights.to(value.dtype).reshape(*grouped, keys) @ value).view(shape)


@contextlib.contextmanager
def _drawing_from(state: generator.State | None) -> Iterator[None]:
    now = generator.state()
    if state is not None:
        generator.restore(state)
    yield
    if state is not None:
        generator.restore(now)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: _Options
    ) -> Tensor:
        context.save_for_backward(query, key, value, mask)
        context.options, context.random = options, generator.state() if options.dropout else None
        blocks: list[Tensor] = []
        for number, rows in enumerate(query.split(QUERIES_AT_A_TIME, -2)):
            if blocks:  # Or XLA would compute the blocks side by side.
                blocks[-1], rows = lazy.behind_barrier([blocks[-1], rows])
            blocks.append(_block(number * QUERIES_AT_A_TIME, rows, key, value, mask, options))
        return torch.cat(blocks, -2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        query, key, value, mask = context.saved_tensors
        wide = torch.promote_types(key.dtype, torch.float32)
        sums, by_block = [torch.zeros_like(each, dtype=wide) for each in (key, value)], []  # type: ignore[var-annotated]
        pieces = zip(*(each.split(QUERIES_AT_A_TIME, -2) for each in (query, gradient)), strict=True)
        with _drawing_from(context.random), torch.autocast("xla", enabled=False):
            for number, (rows, incoming) in enumerate(pieces):
                rows, incoming, *rest = lazy.behind_barrier([rows, incoming, *sums, *by_block[-1:]])
                sums, by_block[-1:] = rest[:2], rest[2:]
                with torch.enable_grad():
                    leaves = [each.detach().requires_grad_() for each in (rows, key, value)]
                    output = _block(number * QUERIES_AT_A_TIME, *leaves, mask, context.options)  # type: ignore[call-arg,arg-type]
                of_rows, *others = torch.autograd.grad(output, leaves, incoming)
                sums = [total + each for total, each in zip(sums, others, strict=True)]
                by_block.append(of_rows)
        return torch.cat(by_block, -2), *(each.to(key.dtype) for each in sums), None, None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    fits = query.dim() == key.dim() == value.dim() >= 3 and key.shape[:-1] == value.shape[:-1]
    if not fits or query.shape[-2] <= QUERIES_AT_A_TIME or not query.dtype == key.dtype == value.dtype:
        return NotImplemented
    shares_keys = enable_gqa and not query.shape[-3] % key.shape[-3]
    if query.shape[:-3] != key.shape[:-3] or not (shares_keys or query.shape[-3] == key.shape[-3]):
        return NotImplemented
    if mask is not None and (is_causal or mask.requires_grad):
        return NotImplemented
    options = _Options(dropout_p, is_causal, query.shape[-1] ** -0.5 if scale is None else scale)
    with torch.autocast("xla", enabled=False):
        return _Attention.apply(query, key, value, mask, options)


@patch(
    "Blockwise attention, on accelerators", Span.RUN, "torch_xla's keeps a weight for every pair of tokens"
)
def blockwise(changes: Changes) -> None:
    override = Override(aten.scaled_dot_product_attention.default, "AutogradXLA", _attention)
    changes.callback(register([override])._destroy)
