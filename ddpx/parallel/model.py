"""Make a module data parallel, for `DistributedDataParallel` and for a Trainer alike."""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpx.collectives.group import Group
from ddpx.optim import updates
from ddpx.parallel import replicas
from ddpx.parallel.activation_checkpointing.blocks import recompute
from ddpx.parallel.fsdp import initialization
from ddpx.parallel.fsdp.full_sharding import FullSharding, shard_on_host
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.options import ParallelOptions
from ddpx.parallel.reducer import Reducer
from ddpx.parallel.sharding import ShardingStrategy
from ddpx.parallel.zero import ZeroSharding
from ddpx.patches import Changes


class ParallelModel:
    """The stages of setting a module up, in order. A Trainer runs the user's hooks between them."""

    def __init__(self, module: nn.Module, group: Group, options: ParallelOptions, changes: Changes) -> None:
        """Closing `changes` takes the hooks off the module again."""
        self.module, self.group, self._options, self._changes = module, group, options, changes
        self.spec = ShardSpec(group, options.fsdp_group_size) if options.fsdp else None
        self.fsdp: FullSharding | None = None

    def prepare_to_load(self) -> None:
        """Give the module tensors that a checkpoint can be loaded into."""
        if self.spec:
            shard_on_host(self.module, self.spec, will_load=True)
        else:
            initialization.materialize(self.module, self.group, None, will_load=True)

    def distribute(self, broadcast_buffers: bool = True, **settings: Any) -> None:
        """Give every rank the first rank's weights, or its shards of them. All must have equal `settings`."""
        settings |= self._options.that_ranks_must_share() | {"broadcast_buffers": broadcast_buffers}
        settings["backend"] = self.group.backend.name
        replicas.check_same_model(self.module, self.group, settings)
        if self.spec:
            self.fsdp = FullSharding(self.module, self.spec, self._options.fsdp_blocks, self._changes)
            hook = functools.partial(_shard_its_optimizer, weakref.ref(self.fsdp))
            self._changes.enter_context(register_optimizer_step_pre_hook(hook))
        else:
            initialization.make_whole(self.module, self.group)
            if self.group.backend.host != "meta":
                replicas.copy_from_first_rank(self.module, self.group, broadcast_buffers)

    def checkpoint_activations(self) -> None:
        if blocks := self._options.activation_checkpointing:
            recompute(self._changes, self.module, self._options.fsdp_blocks if blocks is True else blocks)

    def make_reducer(self, keep_whole: bool = False, compression: torch.dtype | None = None) -> Reducer:
        options = self._options
        sharding = self.fsdp or ShardingStrategy(
            self.module, self.group, options.bucket_cap_mb, options.find_unused_parameters, compression
        )
        if options.zero:
            sharding = ZeroSharding(sharding, options.zero_group_size)
        return Reducer(sharding, keep_whole)


def _shard_its_optimizer(reference: weakref.ref[FullSharding], optimizer: Any, *_: Any) -> None:
    """Runs before any optimizer's step, since nobody tells ddpx of those that a plain loop makes."""
    parameters = updates.parameters_of(optimizer)
    if (fsdp := reference()) is not None and any(map(fsdp.owns, parameters)):
        updates.use_partition(optimizer, fsdp, fsdp.backend)
