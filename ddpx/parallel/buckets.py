"""Plan, from names, shapes and dtypes alone, which gradients travel together."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from ddpx import trace
from ddpx.parallel.options import check_cap


@dataclass(frozen=True)
class Bucket:
    dtype: torch.dtype
    names: tuple[str, ...]
    bytes: int


def plan_buckets(tensors: Iterable[tuple[str, torch.Tensor]], bucket_cap_mb: float) -> list[Bucket]:
    """Fill buckets of one dtype from the last tensor to the first, the order in which gradients appear.

    Only a bucket of one tensor exceeds the cap. Frozen tensors get buckets of their own, which stay
    idle unless they are unfrozen.
    """
    check_cap(bucket_cap_mb)
    cap = bucket_cap_mb * 2**20
    filled: list[tuple[torch.dtype, list[str]]] = []
    sizes: list[int] = []
    filling: dict[tuple[torch.dtype, bool], int] = {}
    for name, tensor in reversed(list(tensors)):
        kind, size = (tensor.dtype, tensor.requires_grad), tensor.numel() * tensor.itemsize
        if kind not in filling or sizes[filling[kind]] + size > cap:
            filling[kind] = len(filled)
            filled.append((tensor.dtype, []))
            sizes.append(0)
        filled[filling[kind]][1].append(name)
        sizes[filling[kind]] += size
    return [Bucket(dtype, tuple(names), size) for (dtype, names), size in zip(filled, sizes, strict=True)]


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


class Buffers:
    """Memory to pack buckets into. It is kept, since faulting in fresh pages costs more than the copy."""

    def __init__(self, count: int) -> None:
        self._free: collections.deque[torch.Tensor] = collections.deque(maxlen=count)

    def pack(self, tensors: Sequence[torch.Tensor], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Always returns a copy, which the caller may overwrite."""
        flat = [tensor.detach().reshape(-1) for tensor in tensors]
        wanted = (sum(map(len, flat)), dtype or flat[0].dtype, flat[0].device)
        if trace.current() is not None:  # A replay has memory of its own, and these would lie idle.
            self._free.clear()
        for index, buffer in enumerate(self._free):
            if (len(buffer), buffer.dtype, buffer.device) == wanted:
                del self._free[index]
                return torch.cat(flat, out=buffer)
        return torch.cat(flat)

    def give_back(self, buffer: torch.Tensor) -> None:
        if trace.current() is None:
            self._free.append(buffer)
