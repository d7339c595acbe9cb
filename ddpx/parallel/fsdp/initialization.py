"""Give a model its first values, with no rank holding more than one whole tensor at a time."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.parallel.fsdp import meta_recording
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.tensor import ShardedTensor, swap, turn_into, turn_plain
from ddpx.patches import Changes

_INITIALIZERS = ("reset_parameters", "_reset_parameters", "init_weights")
_BUILD_IT_SO = (
    'Import ddpx first, and build and initialize the whole model under `with torch.device("meta")`. '
    "Or build it in configure_model, with no meta device."
)


def shard_parameter(parameter: Tensor, shard: Tensor, spec: ShardSpec) -> None:
    turn_into(parameter, ShardedTensor.of(shard, parameter.shape, spec))


def unshard(parameter: ShardedTensor) -> None:
    gradient = parameter.grad
    gradient = gradient.on_host() if isinstance(gradient, ShardedTensor) else None
    turn_plain(parameter, parameter.on_host())
    parameter.grad = gradient


@contextlib.contextmanager
def _drawing_alike(group: Group) -> Iterator[None]:
    """Every rank draws what the first would, and keeps its part of that."""
    own = torch.default_generator.get_state()
    torch.default_generator.set_state(first := group.broadcast(own))
    yield
    if not torch.equal(own, first):
        torch.default_generator.set_state(own)


@contextlib.contextmanager
def sharding_at_birth(spec: ShardSpec) -> Iterator[None]:
    """The model's own code initializes or loads each parameter, which writes this rank's part."""

    def on_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            shard_parameter(parameter, spec.own_shard(parameter), spec)

    with Changes() as changes, _drawing_alike(spec.everyone):
        changes.enter_context(register_module_parameter_registration_hook(on_parameter))
        # transformers' threads would read, and convert, the whole file ahead of their consumer.
        changes.environ(HF_DEACTIVATE_ASYNC_LOAD="1")
        yield


def _initialize(module: Any) -> None:
    """From the leaves up, as constructors do."""
    if hasattr(module, "_init_weights") and hasattr(module, "initialize_weights"):  # transformers.
        for each in itertools.chain(module.modules(), module.parameters(), module.buffers()):
            vars(each).pop("_is_hf_initialized", None)
        module.initialize_weights()
        return
    for child in module.children():
        _initialize(child)
    if name := next((name for name in _INITIALIZERS if hasattr(module, name)), None):
        getattr(module, name)()


def _was_written(tensor: Tensor, version: int) -> bool:
    """A write through a plain tensor's `data` leaves its version as it was."""
    if isinstance(tensor, ShardedTensor):
        return tensor.writes > 0
    return tensor._version != version or (tensor.is_floating_point() and not tensor.isnan().any())


def materialize(model: nn.Module, group: Group, spec: ShardSpec | None, will_load: bool = False) -> None:
    """Give values to all that is on the meta device. With `will_load`, what a checkpoint holds needs none."""
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    absent = {name: tensor for name, tensor in tensors.items() if tensor.is_meta}
    if not absent:
        return
    is_planned = group.backend.host == "meta"
    present = {name: tensor for name, tensor in tensors.items() if name not in absent}
    loaded = model.state_dict().keys() if will_load else ()
    recorded = {
        name: _recorded(name, each) for name, each in absent.items() if name not in loaded and not is_planned
    }
    for tensor in absent.values():
        device = group.backend.host if isinstance(tensor, nn.Parameter) else "cpu"
        if spec is not None and isinstance(tensor, nn.Parameter):
            shard_parameter(
                tensor,
                torch.zeros(spec.chunking(tensor.shape).shard_shape, dtype=tensor.dtype, device=device),
                spec,
            )
        elif device != "meta":
            unset = torch.nan if tensor.is_floating_point() and not is_planned else 0
            values = torch.full(tensor.shape, unset, dtype=tensor.dtype, device=device)
            swap(tensor, nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values)
    if is_planned:
        return
    versions = {name: tensor._version for name, tensor in absent.items()}
    with _drawing_alike(group), torch.no_grad():
        with _set_aside(model, present):
            _initialize(model)
        now = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
        replay, by_step = (
            meta_recording.Rerun(),
            {value.step: absent[name] for name, value in recorded.items()},
        )
        copies = []
        for name, value in recorded.items():
            if now.get(name) is not (tensor := absent[name]):
                continue
            if (
                original := _unchanged_original(value, by_step)
            ) is not None and original.shape == tensor.shape:
                copies.append((tensor, original))
            elif _was_chosen(model, name, value) or not _was_written(tensor, versions[name]):
                tensor.copy_(_as_constructed(name, value, replay))
        for tensor, original in copies:
            tensor.copy_(original)


def _recorded(name: str, tensor: Tensor) -> meta_recording.Value:
    value = meta_recording.value_of(tensor)
    # Its version counts writes, of which the history has one fewer than it has steps.
    is_unseen = tensor._version >= len(list(value.history()))
    if isinstance(tensor, nn.Parameter) and tensor.numel() and is_unseen:
        raise DDPXError(
            f"{name} is on the meta device, and ddpx did not see how it got its values. {_BUILD_IT_SO}"
        )
    return value


def _was_chosen(model: nn.Module, name: str, value: meta_recording.Value) -> bool:
    """Whether the model's code set it on top of its layer's own first values, as LoRA zeroes a matrix."""
    steps = value.steps_that_give_values()
    layer = model.get_submodule(name.rpartition(".")[0])
    is_torchs = type(layer).__module__.startswith("torch.nn.modules.") and hasattr(layer, "reset_parameters")
    # In a layer of the model's own, the first may be a placeholder that an initializer is to replace.
    return any(not step.is_stock for step in (steps if is_torchs else steps[:-1]))


def _unchanged_original(value: meta_recording.Value, by_step: dict[Any, Tensor]) -> Tensor | None:
    """The model's tensor of which this one is a copy, as a teacher is of its student."""
    source = value.copied_from()
    is_plain_copy = source is not None and source.step is not None and len(list(value.history())) == 1
    return by_step.get(source.step) if source and is_plain_copy else None


def _as_constructed(name: str, value: meta_recording.Value, replay: meta_recording.Rerun) -> Tensor:
    if not value.steps_that_give_values() and all(value.layout[0]):
        raise DDPXError(
            f"{name} was built on the meta device, and no reset_parameters() gives it values. "
            "Add that method to its module, or build the model in configure_model."
        )
    try:
        return replay(value)
    except (meta_recording.NotRecorded, RecursionError):
        raise DDPXError(
            f"{name} is on the meta device, and ddpx cannot repeat how it got its values. {_BUILD_IT_SO}"
        ) from None


def make_whole(model: nn.Module, group: Group) -> None:
    """For a layout that needs it so, whether the model is on the meta device or an earlier run sharded it."""
    for parameter in model.parameters():
        if isinstance(parameter, ShardedTensor):
            unshard(parameter)
    materialize(model, group, None)


@contextlib.contextmanager
def _set_aside(model: nn.Module, present: dict[str, Tensor]) -> Iterator[None]:
    """What has values already, such as pretrained weights, keeps them. Initializers get meta tensors."""
    kept = set(map(id, present.values()))
    with contextlib.ExitStack() as stack:
        holders: list[Any] = [each for one in model.modules() for each in (one._parameters, one._buffers)]
        for holder in holders:
            for name, tensor in list(holder.items()):
                if tensor is not None and id(tensor) in kept:
                    stack.callback(holder.__setitem__, name, tensor)
                    outline = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    holder[name] = (
                        nn.Parameter(outline, False) if isinstance(tensor, nn.Parameter) else outline
                    )
        yield
