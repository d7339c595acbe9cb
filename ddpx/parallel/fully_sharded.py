"""The layout in which each rank holds a part of every parameter, gradient and tensor of optimizer state."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpx.collectives.sharded import Sharded
from ddpx.collectives.shards import Shards
from ddpx.errors import DDPXError
from ddpx.optim import updates
from ddpx.parallel import building, replicas
from ddpx.parallel.blocks import Kinds, check_kinds, find_blocks
from ddpx.parallel.gatherer import Gatherer
from ddpx.parallel.layout import Layout
from ddpx.patches import Changes

# A model up to this size is made whole again when a run ends.
SMALL_MODEL_BYTES = 2**30
_NOT_WITH_FSDP = {
    "zero": (False, "it shards the optimizer's state already"),
    "find_unused_parameters": (
        False,
        "all ranks must use the same ones, and may leave any unused without it",
    ),
    "bucket_cap_mb": (25, "gradients travel by blocks"),
    "compression": (None, "gradients are averaged in their own dtype"),
}


def check_options(*, fsdp: bool, **options: Any) -> None:
    if options["fsdp_blocks"] is not None:
        check_kinds("fsdp_blocks", options["fsdp_blocks"])
    for name in ("fsdp_group_size", "fsdp_blocks"):
        if not fsdp and options[name] is not None:
            raise DDPXError(f"{name} is set, but fsdp is not.")
    for name, (default, reason) in _NOT_WITH_FSDP.items():
        if fsdp and options.get(name, default) != default:
            raise DDPXError(f"fsdp cannot honour {name}={options[name]!r}: {reason}.")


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
        if type(parameter) not in (nn.Parameter, Sharded):
            raise DDPXError(f"FSDP cannot shard {name}, a {type(parameter).__name__}.")
        if isinstance(parameter, Sharded):
            address = id(parameter.part())
        else:
            address = parameter.data_ptr() if parameter.is_cpu else 0
        if address != 0 and owners.setdefault(address, name) != name:
            raise DDPXError(f"FSDP cannot shard {name}, a view of another parameter. Tie them as one object.")


def shard_on_host(model: nn.Module, shards: Shards, will_load: bool = False) -> None:
    """Leave each rank with its part of the first rank's weights. It may be called again."""
    _refuse_what_cannot_be_sharded(model)
    backend = shards.backend
    for parameter in model.parameters():
        if isinstance(parameter, Sharded) and parameter.shards.holders.ranks != shards.holders.ranks:
            building.unshard(parameter)
        if isinstance(parameter, Sharded) and not parameter.is_entire:
            parameter.data = parameter.detach().clone()
        if isinstance(parameter, Sharded):
            parameter.shards = shards
        elif not parameter.is_meta:
            (whole,) = backend.read([parameter])
            whole = shards.everyone.broadcast(whole) if shards.everyone.size > 1 else whole
            building.shard(parameter, shards.own_part(whole), shards)
    building.materialize(model, shards.everyone, shards, will_load)
    for name, parameter in model.named_parameters():
        vars(parameter)["label"] = name


class FullySharded(Layout):
    """Gradients are averaged into parts during the backward pass, so it has no buckets."""

    name = "FSDP"

    def __init__(self, model: nn.Module, shards: Shards, kinds: Kinds | None, changes: Changes) -> None:
        """The model's parameters end on the device. Closing `changes` ends its gathering by blocks."""
        blocks = find_blocks(model, kinds, "fsdp_blocks")
        shard_on_host(model, shards)
        super().__init__(model, shards.everyone, bucket_cap_mb=25)
        self.buckets, self._shards = [], shards
        self.gatherer = Gatherer(model, blocks, shards, changes)
        self._sharded: list[Sharded] = list(self.parameters.values())  # type: ignore[arg-type]
        if self.backend.host != "meta":
            replicas.broadcast(replicas.shared_buffers(model), self.group)
        for parameter in self._sharded:
            (part,) = self.backend.read([parameter.part()])
            if shards.replicas.size > 1 and not part.is_meta:
                part = shards.replicas.broadcast(part)
            parameter.grad = None
            parameter.hold(self.backend.upload([part])[0])
            changes.set(parameter, "reader", self.gatherer)
        layout = weakref.ref(self)

        def attach_if_ours(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            readers = (getattr(each, "reader", None) for each in updates.parameters_of(optimizer))
            if (alive := layout()) is not None and alive.gatherer in readers:
                alive.attach(optimizer)

        changes.enter_context(register_optimizer_step_pre_hook(attach_if_ours))

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        updates.restrict(optimizer, self, self.backend)

    def account_for_unused(self) -> None:
        self.gatherer.finish_backward()

    @contextlib.contextmanager
    def announcing_gathers(self, announce: Callable[[Any], None]) -> Iterator[None]:
        with Changes() as changes:
            changes.set(self.gatherer, "announce", announce)
            yield

    def join_gather(self, description: Any) -> None:
        labels, dtypes, name = description
        parameters: list[Any] = [self.parameters[label] for label in labels]
        if dtypes is None:
            parameters[0].gathered()
        else:
            self.gatherer.begin_gathering(parameters, dtypes, name, None)()

    def leave_device(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        for parameter in self._sharded:
            gradient = parameter.grad
            parameter.grad = None
            parameter.hold(self.backend.read([parameter.part()])[0])
            if isinstance(gradient, Sharded):
                parameter.parts["grad"] = self.backend.read([gradient.part()])[0]
        if sum(parameter.nbytes for parameter in self._sharded) <= SMALL_MODEL_BYTES:
            for parameter in self._sharded:
                building.unshard(parameter)
            for state in (each for optimizer in optimizers for each in optimizer.state.values()):
                state.update({k: each.on_host() for k, each in state.items() if isinstance(each, Sharded)})

    # As a share

    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        if any(getattr(each, "reader", None) is not self.gatherer for each in parameters):
            raise DDPXError("FSDP needs every parameter of the optimizer to belong to the model at setup.")

    def shape_of(self, parameter: Tensor) -> tuple[int, ...]:
        return self._shards.cut(parameter.shape).part

    def part_of(self, whole: Any) -> Tensor:
        return whole.part()

    def gradient_of(self, parameter: Any) -> Tensor:
        return parameter.part("grad")

    def sum_over_parts(self, value: Tensor) -> Tensor:
        return self._shards.holders.all_reduce(value)

    def clip(self, parameters: Sequence[nn.Parameter], limit: float, by_norm: bool) -> None:
        self.clip_parts(list(map(self.gradient_of, parameters)), limit, by_norm)

    def finish_update(self, parts: dict[Any, Tensor]) -> dict[nn.Parameter, Tensor]:
        owners: dict[Tensor, Sharded] = {}
        for parameter in parts:
            if (other := owners.setdefault(parameter.part(), parameter)) is not parameter:
                raise DDPXError(
                    f"FSDP cannot update both {other.label} and {parameter.label}, which share their data. "
                    "Tie them as one object, or assign a clone()."
                )
        for parameter, part in parts.items():
            parameter.write(part)
        return {}

    def state_to_keep(self, value: Tensor) -> Tensor:
        if isinstance(value, Sharded) and value.shards.holders.ranks == self._shards.holders.ranks:
            return self.backend.read([value.part()])[0]
        return self._shards.own_part(value.cpu())

    def state_to_save(self, value: Tensor, parameter: Tensor) -> Tensor:
        if value.shape != self.shape_of(parameter):
            return value
        return Sharded.of(self.backend.read([value])[0], parameter.shape, self._shards)
