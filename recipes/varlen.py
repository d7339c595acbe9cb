"""Attention over packed documents with no mask, through torch's variable-length CUDA kernels.

They take the documents' bounds as a tensor. Its size is fixed here, with empty documents in the spare places,
so one CUDA graph serves every batch. `torch.nn.attention.varlen` has no dropout and is not in torch 2.9.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

DEVICES = ("cuda",)
_CAUSAL = 1


def _flash(query: Tensor, key: Tensor, value: Tensor, *bounds: Any, dropout: float, scale: Any) -> Tensor:
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, *bounds, dropout, True, False, scale=scale)[0]


def _efficient(query: Tensor, key: Tensor, value: Tensor, *bounds: Any, dropout: float, scale: Any) -> Tensor:
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    kernel = torch.ops.aten._efficient_attention_forward
    return kernel(query[None], key[None], value[None], None, *bounds, dropout, _CAUSAL, True, scale=scale)[0][
        0
    ]


class Kernel(NamedTuple):
    # Takes tensors of tokens by heads by features, then the bounds and the longest length, each twice.
    attend: Callable[..., Tensor]
    # The most documents in a sequence of a given length. The backward pass takes scratch memory for each
    # place: 128 tokens' worth in the flash kernel, and a whole sequence's in the other.
    capacity: Callable[[int], int]


# In order of preference, by their names in transformers, which gives "flash" in a name a meaning of its own.
KERNELS = {
    "varlen_fa": Kernel(_flash, lambda length: max(32, length // 32)),
    "varlen_efficient": Kernel(_efficient, lambda length: 32),
}


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else dtype


def _attention(kernel: Kernel, module: nn.Module, *tensors: Any, **options: Any) -> tuple[Tensor, None]:
    """For transformers' attention interface. A call that brings no bounds goes to its own `sdpa`."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if (bounds := options.get("cu_seq_lens_q")) is None:
        return sdpa_attention_forward(module, *tensors, **options)
    if options.get("position_bias") is not None:
        raise ValueError("the kernel takes no bias")
    batch, _, length, _ = tensors[0].shape
    dtype = compute_dtype(tensors[0].device, tensors[0].dtype)  # Autocast does not cover these operators.
    flat = (each.to(dtype).transpose(1, 2).contiguous().flatten(0, 1) for each in tensors[:3])
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    output = kernel.attend(*flat, bounds, bounds, length, length, dropout=dropout, scale=scale)
    return output.unflatten(0, (batch, length)), None


def use(model: Any, name: str) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, partial(_attention, KERNELS[name]))
    AttentionMaskInterface.register(name, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(name)


def inputs(documents: Tensor, kernel: Kernel) -> dict[str, Tensor]:
    """In the place of a mask. `documents` numbers each token's document in its sequence, from 1."""
    batch, length = documents.shape
    capacity, device = kernel.capacity(length), documents.device
    numbers = documents + capacity * torch.arange(batch, device=device)[:, None]
    places = torch.arange(1, batch * capacity + 2, device=device)
    return {
        "cu_seq_lens_q": torch.searchsorted(numbers.flatten(), places, out_int32=True),
        # transformers builds no mask if given one of four dimensions. A layer that reads this one fails.
        "attention_mask": documents.new_empty((0, 0, 0, 0), dtype=torch.bool),
    }


def has_right_gradients(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> bool:
    """With empty documents among the others. A trial on the model runs no backward pass."""
    with torch.inference_mode(False), torch.enable_grad():
        values = torch.randn(3, 12, 2, 16, generator=torch.Generator().manual_seed(0))
        values = values.to(device, dtype).requires_grad_()
        bounds = torch.tensor([0, 5, 5, 12, 12], dtype=torch.int32, device=device)
        found = kernel.attend(*values, bounds, bounds, 12, 12, dropout=0.0, scale=None)
        attend = partial(functional.scaled_dot_product_attention, is_causal=True)
        expected = torch.cat([attend(*each) for each in values.transpose(1, 2).split([5, 7], 2)], 1)
        ours, theirs = (torch.autograd.grad(each.square().sum(), values)[0] for each in (found, expected))
    return bool((ours - theirs).abs().max() <= 0.05 * theirs.abs().max())
