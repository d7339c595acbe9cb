"""`DistributedDataParallel`, with buckets that are planned once and never rebuilt."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ddpx.collectives.process_group import group_of
from ddpx.errors import DDPXError
from ddpx.parallel import replicas
from ddpx.parallel.activation_checkpointing import recompute
from ddpx.parallel.fsdp.blocks import LayerTypes, check_layer_types
from ddpx.parallel.fsdp.full_sharding import FullSharding, check_options
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.reducer import Reducer
from ddpx.parallel.sharding import ShardingStrategy
from ddpx.patches import Changes

__replay_scope__ = "observed"


class DistributedDataParallel(nn.Module):
    """Averages gradients across ranks by the time `backward()` returns.

    The arguments mean what they do in `torch.nn.parallel.DistributedDataParallel`.
    `compression=torch.bfloat16` sends buckets in that dtype. The rest are as in `DDPXStrategy`.
    With `fsdp`, the module may be on the CPU or the meta device, and only its parts reach the device.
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
        for name, parameter in module.named_parameters():
            if not fsdp and not group.backend.holds(parameter):
                device = "the XLA device" if group.backend.name == "xla" else group.backend.device
                raise DDPXError(f"{name} is not on {device}. Pass `model.to(ddpx.init())`.")
        settings = {
            "bucket_cap_mb": bucket_cap_mb,
            "broadcast_buffers": broadcast_buffers,
            "find_unused_parameters": find_unused_parameters,
            "compression": compression,
            "fsdp": fsdp,
            "fsdp_group_size": fsdp_group_size,
        }
        check_options(**settings, fsdp_blocks=fsdp_blocks)  # type: ignore[arg-type]
        replicas.check_same_model(module, group, settings)
        changes = Changes()  # They last as long as the module does.
        if fsdp:
            sharding: ShardingStrategy = FullSharding(
                module, ShardSpec(group, fsdp_group_size), fsdp_blocks, changes
            )
            module.to(group.backend.device)
        else:
            replicas.copy_from_first_rank(module, group, with_buffers=broadcast_buffers)
            sharding = ShardingStrategy(module, group, bucket_cap_mb, find_unused_parameters, compression)
        if activation_checkpointing is not False:
            if activation_checkpointing is not True:
                check_layer_types("activation_checkpointing", activation_checkpointing)
            recompute(
                changes, module, fsdp_blocks if activation_checkpointing is True else activation_checkpointing
            )
        self.module = module
        self.process_group = process_group or dist.group.WORLD
        self.broadcast_buffers = broadcast_buffers
        self.require_backward_grad_sync = True
        self._reducer = Reducer(sharding)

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
