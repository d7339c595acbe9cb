"""Pad a tensor to a given length."""

import torch


def pad(tensor: torch.Tensor, dim: int, length: int, value: float = 0) -> torch.Tensor:
    """Append `value` along `dim` up to `length`. A tensor of that length is returned as it is."""
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    if not shape[dim]:
        return tensor
    return torch.cat([tensor, tensor.new_full(shape, value) if value else tensor.new_zeros(shape)], dim)
