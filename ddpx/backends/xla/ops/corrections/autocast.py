"""Autocast for attention. torch_xla has none, so a float32 query with a bfloat16 value is an error."""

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
