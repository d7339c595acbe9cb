"""Autocast where torch_xla's differs from both the CPU's and CUDA's.

It has none for attention, so a float32 query with a bfloat16 value is an error. It makes batch norm return
float32, and ReLU and max pooling bfloat16, whatever they are given.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_KEY = torch._C._dispatch_key_parse("AutocastXLA")


def _attention(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    dtype = torch.get_autocast_dtype("xla")
    inputs = [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in args[:3]]
    return _ATTENTION.redispatch(keys.remove(_KEY), *inputs, *args[3:], **kwargs)


def register(library: torch.library.Library) -> None:
    library.impl(_ATTENTION, _attention, "AutocastXLA", with_keyset=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ("batch_norm", "max_pool2d", "relu"):
            library.impl(name, torch.library.fallthrough_kernel, "AutocastXLA", allow_override=True)
