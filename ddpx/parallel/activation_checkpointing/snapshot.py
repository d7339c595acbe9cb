"""Keeps the value that a tensor had when a block read it, with no copy unless someone writes to it."""

import weakref

import torch
from torch import Tensor

from ddpx.errors import DDPXError
from ddpx.parallel.fsdp import writes
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.wrapper_tensor import has_strides, storage_of, version_of

# A copy of a tensor up to this size costs less than any block's activations.
_SMALL = 2**16


class Snapshot:
    """Copy-on-write. Use it with torch functions disabled."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.requires_grad, self.is_copy = tensor.detach(), tensor.requires_grad, False
        self._version, self.storage = version_of(tensor), weakref.ref(storage_of(tensor))
        writes.watch(tensor.local_shard() if isinstance(tensor, ShardedTensor) else tensor, self)

    def before_write(self) -> None:
        if self.is_copy or not self._is_intact():
            return
        self.is_copy = True
        if isinstance(self._tensor, ShardedTensor):
            self._tensor.shards["value"] = self._tensor.local_shard().clone()
        else:
            self._tensor = copy_of(self._tensor)

    def copy_if(self, is_needed: bool) -> None:
        """Copy now if need be or cheap, since a write outside all blocks may come unannounced."""
        if not isinstance(self._tensor, ShardedTensor) and (is_needed or _extent(self._tensor) <= _SMALL):
            self.before_write()

    def is_current(self, tensor: Tensor) -> bool:
        """Whether a later read of the tensor can use this snapshot too."""
        if self.is_copy or isinstance(tensor, ShardedTensor) or tensor.requires_grad != self.requires_grad:
            return False
        return self._is_intact() and tensor.layout == torch.strided and tensor.is_set_to(self._tensor)

    def _is_intact(self) -> bool:
        """Every write to a sharded tensor is announced."""
        return isinstance(self._tensor, ShardedTensor) or version_of(self._tensor) == self._version

    def value(self) -> Tensor:
        if not self.is_copy and not self._is_intact():
            raise DDPXError(
                f"A checkpointed block read a tensor of the shape {tuple(self._tensor.shape)}, which was "
                "changed in place before the backward pass. Give the block a clone(), or change it later."
            )
        return self._tensor.detach().requires_grad_(self.requires_grad)


def _extent(tensor: Tensor) -> int:
    """How many elements of its storage lie between its first and its last."""
    if not has_strides(tensor) or not tensor.numel():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def copy_of(tensor: Tensor) -> Tensor:
    """A clone with the same strides, by which a torch function may choose its operators."""
    if isinstance(tensor, ShardedTensor) or _extent(tensor) == tensor.numel():
        return tensor.clone()
    return tensor.as_strided((_extent(tensor),), (1,)).clone().as_strided(tensor.shape, tensor.stride())
