"""The three methods by which `torch.distributed.checkpoint` saves and loads a sharded tensor."""

from typing import Any

import torch


def chunks(tensor: Any) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    if not tensor.is_entire:
        raise ValueError("a view of a sharded tensor cannot be saved or loaded. Pass its clone()")
    dim, start, length = tensor.spec.own_span(tensor.shape)
    offsets = torch.Size(start if each == dim else 0 for each in range(tensor.dim()))
    sizes = torch.Size(length if each == dim else size for each, size in enumerate(tensor.shape))
    return [ChunkStorageMetadata(offsets, sizes)] if length or not tensor.spec.shard_group.index else []


def write_items(tensor: Any, name: str, _: Any) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    properties = metadata.TensorProperties(dtype=tensor.dtype)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in chunks(tensor)
    ]


def unpadded(tensor: Any, index: Any = None) -> torch.Tensor:
    shard, (dim, _, length) = tensor.local_shard(), tensor.spec.own_span(tensor.shape)
    if tensor.dim() == 0:
        return shard.view(())
    return shard if length == shard.shape[dim] else shard.narrow(dim, 0, length)
