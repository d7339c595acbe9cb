"""Count a batch's samples and tokens."""

from collections.abc import Mapping
from typing import Any

import torch


def samples_and_tokens(leaves: Mapping[str, Any]) -> tuple[int, int]:
    """Goes by `input_ids`, or else by the first tensor. Only a matrix of integers holds tokens."""
    tensors = {name: each for name, each in leaves.items() if isinstance(each, torch.Tensor) and each.dim()}
    named = [each for name, each in tensors.items() if "input_ids" in name]
    if (first := next(iter(named or tensors.values()), None)) is None:
        return 0, 0
    return len(first), first.numel() if first.dim() == 2 and first.dtype in (torch.int64, torch.int32) else 0
