"""Scaled dot-product attention with no dropout. With dropout it is left to its matrix products."""

from typing import Any

import torch
from torch import Tensor

from ddpx import flops
from ddpx.backends.xla.cpu_kernels import blas
from ddpx.backends.xla.cpu_kernels.call import (
    call,
    differentiable_gradients,
    fill,
    is_worth_a_call,
    like,
    multiplies_in,
    supported,
)
from ddpx.backends.xla.runtime.overrides import Override, widen

aten = torch.ops.aten

# Up to this many keys, keeping the attention weights is faster than the flash kernel's recomputing them.
_FEW_KEYS = 128


def _run_flash(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> None:
    out, log_sums, causal, scale = rest
    flash = aten._scaled_dot_product_flash_attention_for_cpu.default
    fill([out, log_sums], flash(query, key, value, 0.0, causal, attn_mask=mask, scale=scale))


def _run_flash_backward(*arguments: Any) -> None:
    *saved, mask, grad_query, grad_key, grad_value, causal, scale = arguments
    flash = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    fill([grad_query, grad_key, grad_value], flash(*saved, 0.0, causal, attn_mask=mask, scale=scale))


def _multiply(left: Tensor, right: Tensor, out: Tensor | None) -> None:
    if out is not None:
        blas.multiply(left.flatten(0, 1), right.flatten(0, 1), out.flatten(0, 1))


def _run_short(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> None:
    out, weights, causal, scale = rest
    _multiply(query * scale, key.mT, weights)
    if causal:
        weights += weights.new_full(weights.shape[-2:], -torch.inf).triu_(1)
    if mask is not None:
        weights += mask
    torch._softmax(weights, -1, False, out=weights)
    if mask is not None and (blind := mask.isneginf().all(-1, keepdim=True)).any():
        weights.masked_fill_(blind, 0)
    _multiply(weights, value, out)


def _run_short_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> None:
    weights, grad_query, grad_key, grad_value, scale = rest
    _multiply(weights.mT, grad, grad_value)
    _multiply(grad * scale, value.mT, grad_weights := torch.empty_like(weights))
    grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
    _multiply(grad_scores, key, grad_query)
    _multiply(grad_scores.mT, query, grad_key)


def _is_short(key: Tensor) -> bool:
    return key.shape[2] <= _FEW_KEYS


def _call(run: Any, inputs: list[Any], *rest: Any) -> list[Any]:
    """`inputs` start with the query and the key. A backward pass has a gradient first, and twice the work."""
    is_backward = run in (_run_short_backward, _run_flash_backward)
    query, key = inputs[is_backward:][:2]
    count = flops.of_attention(query, key, is_backward)
    # Only the flash kernel keeps scores in float32 while it multiplies in bfloat16. Without AMX that is slow.
    is_narrow = multiplies_in(query.dtype) and torch.cpu._is_amx_tile_supported() and not _is_short(key)
    return call(run, inputs, *rest, widens=not is_narrow, flops=count)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
    ) -> Tensor:
        run, kept = (_run_short, key.shape[2:3]) if _is_short(key) else (_run_flash, ())
        outputs = [like(query), ((*query.shape[:-1], *kept), widen(query.dtype))]
        out, softmax = _call(run, [query, key, value, mask], outputs, *options)
        context.save_for_backward(query, key, value, out, softmax, mask)
        context.options = options
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        *inputs, out, softmax, mask = context.saved_tensors
        causal, scale = context.options

        def plain(*inputs: Tensor) -> Tensor:
            return aten._scaled_dot_product_attention_math(*inputs, mask, 0.0, causal, scale=scale)[0]

        outputs = [like(tensor, context.needs_input_grad[i]) for i, tensor in enumerate(inputs)]
        if torch.is_grad_enabled():
            grads = differentiable_gradients(plain, inputs, grad)
        elif _is_short(inputs[1]):
            grads = _call(_run_short_backward, [grad, *inputs, softmax], outputs, scale)
        else:
            grads = _call(_run_flash_backward, [grad, *inputs, out, softmax, mask], outputs, causal, scale)
        return *grads, None, None, None


def _mask_fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores = (*query.shape[:-1], key.shape[-2])
    return (
        mask.device.type == "xla"
        and not mask.requires_grad
        and mask.dtype in (torch.bool, torch.float32, query.dtype)
        and widen(mask.dtype) in (torch.bool, widen(query.dtype))
        and 2 <= mask.dim() <= 4
        and all(size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False))
    )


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
    if (
        dropout_p != 0
        or not supported(query, key, value)
        or not is_worth_a_call(query, key)
        or not query.dim() == key.dim() == 4
        or key.shape != value.shape
        or key.shape != (*query.shape[:2], key.shape[2], query.shape[3])
        or (mask is not None and (is_causal or not _mask_fits(mask, query, key)))
    ):
        return NotImplemented
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
        mask = mask[(None,) * (4 - mask.dim())]
    return _Attention.apply(
        query, key, value, mask, is_causal, query.shape[3] ** -0.5 if scale is None else scale
    )


OVERRIDES = (Override(aten.scaled_dot_product_attention.default, "AutogradXLA", _attention),)
