"""Give each rank of a sharded run its parts of a checkpoint, and put a whole one together from them."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ddpx.checkpoint import folder_reading
from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.nested import map_tensors
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.storage import Place, ReplacedError, again_if_replaced

T = TypeVar("T")
_SECTIONS = ("state_dict", "optimizer_states")


def _on_all_or_none(group: Group, action: Callable[[], T]) -> T:
    fault = None
    try:
        result = action()
    except DDPXError as error:
        # An exception's cause does not travel with it.
        fault = error, error.__cause__ if isinstance(error.__cause__, ReplacedError) else None
    if first := next(filter(None, group.gather_objects(fault, "loading a checkpoint")), None):
        raise first[0] from first[1]
    return result


def parts_of_folder(folder: Place, weights_only: bool, spec: ShardSpec) -> dict[str, Any]:
    """A fault that any rank finds in its parts is raised by all."""
    group = spec.everyone

    def read() -> dict[str, Any]:
        save = _on_all_or_none(group, lambda: folder_reading.Save(folder))
        digest = hashlib.sha256(save.listed or b"").digest()
        if len(set(group.gather_objects(digest, "loading a checkpoint"))) > 1:
            raise DDPXError(
                f"The ranks find different files in the checkpoint {folder}. They must all share that disk."
            ) from ReplacedError()
        return _on_all_or_none(group, lambda: save.read(weights_only, spec))

    return again_if_replaced(read)


def parts_of_whole(whole: Any, spec: ShardSpec) -> Any:
    """The first rank has the checkpoint, or the error that reading it gave. One tensor travels at a time."""
    group, waiting = spec.everyone, []

    def set_aside(tensor: Tensor) -> Tensor:
        waiting.append(tensor)
        return tensor.to("meta")

    def receive(like: Tensor) -> Tensor:
        tensor = waiting.pop() if group.index == 0 else torch.empty_like(like, device="cpu")
        tensor = group.broadcast(tensor)
        if not like.dim() or not like.numel():
            return tensor
        return ShardedTensor.of(spec.own_shard(tensor), like.shape, spec)

    if isinstance(whole, dict):
        whole = whole | {name: map_tensors(whole[name], set_aside) for name in _SECTIONS if name in whole}
    if not isinstance(outline := group.broadcast_object(whole), dict):
        return outline
    waiting.reverse()
    return outline | {name: map_tensors(outline[name], receive) for name in _SECTIONS if name in outline}


def whole_on_first_rank(checkpoint: dict[str, Any], is_first: bool) -> dict[str, Any]:
    """Every rank calls this. Tied weights are still one tensor."""
    made: dict[int, Any] = {}

    def gather(tensor: Tensor) -> Any:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        if (key := id(tensor.local_shard() if tensor.is_entire else tensor)) not in made:
            whole = tensor.on_host().clone()
            made[key] = whole if is_first else None
        return made[key]

    return map_tensors(checkpoint, gather)
