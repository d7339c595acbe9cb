"""The sharding strategy in which parameters, gradients and optimizer state are all sharded."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ddpx.errors import DDPXError
from ddpx.optim.mirror import Mirror
from ddpx.parallel import replicas
from ddpx.parallel.fsdp import conversion, initialization
from ddpx.parallel.fsdp.blocks import find_blocks
from ddpx.parallel.fsdp.holders import Holders
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.parallel.fsdp.unshard import Unsharder
from ddpx.parallel.options import LayerTypes
from ddpx.parallel.sharding import ShardingStrategy
from ddpx.patches import Changes

# A model up to this size is made whole again when a run ends.
SMALL_MODEL_BYTES = 2**30


def _refuse_what_cannot_be_sharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise DDPXError(f"FSDP cannot shard {name}, a TorchScript module. Use the original.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise DDPXError(
                f"FSDP cannot shard {name}, whose max_norm rewrites the rows that one rank reads."
            )
    if ignored := sorted(replicas.ignored_names(model) & dict(model.named_parameters()).keys()):
        raise DDPXError(f"FSDP cannot shard {ignored[0]}, which the model asks DDP to leave to each rank.")
    owners: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        if type(parameter) not in (nn.Parameter, ShardedTensor, Mirror):
            raise DDPXError(f"FSDP cannot shard {name}, a {type(parameter).__name__}.")
        if isinstance(parameter, ShardedTensor):
            address = id(parameter.local_shard())
        else:
            address = parameter.data_ptr() if parameter.is_cpu else 0
        if address != 0 and owners.setdefault(address, name) != name:
            raise DDPXError(f"FSDP cannot shard {name}, a view of another parameter. Tie them as one object.")


def shard_on_host(model: nn.Module, spec: ShardSpec, will_load: bool = False) -> None:
    """Leave each rank with its shard of the first rank's weights. It may be called again."""
    _refuse_what_cannot_be_sharded(model)
    sharded = [each for each in model.parameters() if isinstance(each, ShardedTensor)]
    conversion.unshard([each for each in sharded if each.spec.shard_group.ranks != spec.shard_group.ranks])
    holders = Holders()
    for name, parameter in model.named_parameters():
        vars(parameter)["label"] = name
        if isinstance(parameter, ShardedTensor):
            if not parameter.is_entire:
                parameter.data = parameter.detach().clone()
            parameter.spec = spec
        elif not parameter.is_meta:
            whole = spec.everyone.broadcast(spec.backend.read([parameter])[0])
            if link := conversion.shard_parameter(parameter, spec.own_shard(whole), spec, holders):
                link.fill(whole)
    initialization.materialize(model, spec.everyone, spec, will_load)
    for name, parameter in model.named_parameters():  # An initializer may have made new ones.
        vars(parameter)["label"] = name


class FullSharding(ShardingStrategy):
    """Gradients are averaged into shards during the backward pass, so it has no buckets."""

    name = "FSDP"
    is_sharded = True

    def __init__(
        self, model: nn.Module, spec: ShardSpec, layer_types: LayerTypes | None, changes: Changes
    ) -> None:
        """The model's parameters end on the device. They are unsharded by blocks until `changes` closes."""
        blocks = find_blocks(model, layer_types, "fsdp_blocks")
        shard_on_host(model, spec)
        super().__init__(model, spec.everyone, bucket_cap_mb=25)
        self.buckets, self._spec = [], spec
        self.unsharder = Unsharder(model, blocks, spec, changes)
        self._sharded: list[ShardedTensor] = list(self.parameters.values())  # type: ignore[arg-type]
        if self.backend.host != "meta":
            replicas.broadcast(replicas.shared_buffers(model), self.group)
        for parameter in self._sharded:
            parameter.grad = None
            changes.set(parameter, "unsharder", self.unsharder)
        conversion.move(self._sharded, self._uploaded)

    def _uploaded(self, shard: Tensor) -> Tensor:
        (shard,) = self.backend.read([shard])
        if self._spec.replicate_group.size > 1 and not shard.is_meta:
            shard = self._spec.replicate_group.broadcast(shard)
        return self.backend.upload([shard])[0]

    def owns(self, parameter: Tensor) -> bool:
        return getattr(parameter, "unsharder", None) is self.unsharder

    def account_for_unused(self) -> None:
        self.unsharder.finish_backward()

    @contextlib.contextmanager
    def announcing_gathers(self, announce: Callable[[Any], None]) -> Iterator[None]:
        """Before each gather of parameters, call `announce` with a picklable description of it."""
        with Changes() as changes:
            changes.set(self.unsharder, "announce", announce)
            yield

    def join_gather(self, description: Any) -> None:
        """Give this rank's shards to a gather that another rank has announced."""
        labels, dtypes, name = description
        parameters: list[Any] = [self.parameters[label] for label in labels]
        if dtypes is None:
            parameters[0].gathered()
        else:
            self.unsharder.begin_gathering(parameters, dtypes, name, None)()

    def leave_device(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Bring the shards to the host, which `module.to` does not. Every rank must call this."""
        for parameter in self._sharded:
            gradient = parameter.grad
            parameter.grad = None
            if isinstance(gradient, ShardedTensor):
                parameter.shards["grad"] = self.backend.read([gradient.local_shard()])[0]
        conversion.move(self._sharded, lambda shard: self.backend.read([shard])[0])
        if sum(parameter.nbytes for parameter in self._sharded) <= SMALL_MODEL_BYTES:
            conversion.unshard(self._sharded)
            for state in (each for optimizer in optimizers for each in optimizer.state.values()):
                state.update(
                    {k: each.on_host() for k, each in state.items() if isinstance(each, ShardedTensor)}
                )

    # As the optimizer's partition

    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        if not all(map(self.owns, parameters)):
            raise DDPXError("FSDP needs every parameter of the optimizer to belong to the model at setup.")

    def shape_of(self, parameter: Tensor) -> tuple[int, ...]:
        return self._spec.chunking(parameter.shape).shard_shape

    def shard_of(self, whole: Any) -> Tensor:
        return whole.local_shard()

    def gradient_of(self, parameter: Any) -> Tensor:
        return parameter.local_shard("grad")

    def sum_over_shards(self, value: Tensor) -> Tensor:
        return self._spec.shard_group.all_reduce(value)

    def clip(self, parameters: Sequence[nn.Parameter], limit: float, by_norm: bool) -> None:
        self.clip_shards(list(map(self.gradient_of, parameters)), limit, by_norm)

    def finish_update(self, shards: dict[Any, Tensor]) -> dict[nn.Parameter, Tensor]:
        owners: dict[Tensor, ShardedTensor] = {}
        for parameter in shards:
            if (other := owners.setdefault(parameter.local_shard(), parameter)) is not parameter:
                raise DDPXError(
                    f"FSDP cannot update both {other.label} and {parameter.label}, which share their data. "
                    "Tie them as one object, or assign a clone()."
                )
        for parameter, shard in shards.items():
            parameter.write(shard)
        return {}

    def state_to_keep(self, value: Tensor) -> Tensor:
        if isinstance(value, ShardedTensor) and value.spec.shard_group.ranks == self._spec.shard_group.ranks:
            return self.backend.read([value.local_shard()])[0]
        return self._spec.own_shard(value.cpu())

    def state_to_save(self, value: Tensor, parameter: Tensor) -> Tensor:
        if value.shape != self.shape_of(parameter):
            return value
        return ShardedTensor.of(self.backend.read([value])[0], parameter.shape, self._spec)
