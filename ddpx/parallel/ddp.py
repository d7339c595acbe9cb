"""`DistributedDataParallel`, with buckets that are planned once and never rebuilt."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ddpx.collectives.process_group import group_of
from ddpx.errors import DDPXError
from ddpx.optim import updates
from ddpx.parallel.fsdp.full_sharding import FullSharding
from ddpx.parallel.model import ParallelModel
from ddpx.parallel.options import LayerTypes, ParallelOptions
from ddpx.parallel.zero import ZeroSharding
from ddpx.patches import Changes

__replay_scope__ = "observed"


class DistributedDataParallel(nn.Module):
    """Averages gradients across ranks by the time `backward()` returns.

    The arguments mean what they do in `torch.nn.parallel.DistributedDataParallel`.
    `compression=torch.bfloat16` sends buckets in that dtype. The rest are as in `DDPXStrategy`.
    With `fsdp`, the module may be on the CPU or the meta device, and only its shards reach the device.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        bucket_cap_mb: float = 25,
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = False,
        compression: torch.dtype | None = None,
        fsdp: bool = False,
        fsdp_group_size: int | None = None,
        fsdp_blocks: LayerTypes | None = None,
        activation_checkpointing: bool | LayerTypes = False,
    ) -> None:
        super().__init__()
        group = group_of(process_group)
        if compression not in (None, torch.bfloat16):
            raise DDPXError(f"compression={compression!r} is neither None nor torch.bfloat16.")
        if fsdp and compression:
            raise DDPXError(
                f"fsdp cannot honour compression={compression!r}: gradients are averaged in their own dtype."
            )
        for name, parameter in module.named_parameters():
            if not fsdp and not group.backend.holds(parameter):
                raise DDPXError(f"{name} is not on {group.backend.device}. Pass `model.to(ddpx.init())`.")
        options = ParallelOptions(
            bucket_cap_mb,
            find_unused_parameters,
            fsdp=fsdp,
            fsdp_group_size=fsdp_group_size,
            fsdp_blocks=fsdp_blocks,
            activation_checkpointing=activation_checkpointing,
        )
        model = ParallelModel(module, group, options, Changes())  # Its changes are never undone.
        model.distribute(broadcast_buffers, compression=compression)
        if fsdp:
            module.to(group.backend.device)
        model.checkpoint_activations()
        self.module = module
        self.process_group = process_group or dist.group.WORLD
        self.broadcast_buffers = broadcast_buffers
        self.require_backward_grad_sync = True
        self._reducer = model.make_reducer(compression=compression)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally. The first backward pass outside this block averages them all."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        will_reduce = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self.broadcast_buffers:
            self._reducer.share_buffers(self.module, will_reduce)
        output = self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            self._reducer.expect_backward(torch.utils._pytree.tree_leaves(output), will_reduce)
        return output


def shard_optimizer(
    optimizer: torch.optim.Optimizer, model: DistributedDataParallel, group_size: int | None = None
) -> None:
    """Turn ZeRO on: each rank keeps its shard of `optimizer`'s state, and updates its shard of `model`.

    With `group_size`, state is split within groups of that many neighbouring ranks and repeated across them.
    """
    if not isinstance(model, DistributedDataParallel):
        raise DDPXError("shard_optimizer needs a model wrapped in ddpx.DistributedDataParallel.")
    sharding = model._reducer.sharding
    if isinstance(sharding, FullSharding):
        raise DDPXError("With fsdp, the optimizer's state is sharded already.")
    if not isinstance(sharding, ZeroSharding):
        sharding = ZeroSharding(sharding, group_size)
    elif sharding.spec.size != (group_size or sharding.group.size):
        raise DDPXError(f"This model is already sharded over groups of {sharding.spec.size} ranks.")
    updates.use_partition(optimizer, sharding, sharding.backend)
    model._reducer.sharding = sharding
