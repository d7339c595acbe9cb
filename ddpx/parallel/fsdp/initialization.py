"""Give a model its first values, with no rank holding more than one whole tensor at a time."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ddpx.collectives.group import Group
from ddpx.optim.mirror import Mirror
from ddpx.parallel.fsdp.conversion import shard_parameter, unshard
from ddpx.parallel.fsdp.first_values import FirstValues, tensors_of
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.swapping import swap
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.patches import Changes


@contextlib.contextmanager
def _with_first_ranks_generator(group: Group) -> Iterator[None]:
    """Within this block, every rank draws the random numbers that the first one does."""
    own = torch.default_generator.get_state()
    torch.default_generator.set_state(first := group.broadcast(own))
    yield
    if not torch.equal(own, first):
        torch.default_generator.set_state(own)


@contextlib.contextmanager
def sharding_new_parameters(spec: ShardSpec) -> Iterator[None]:
    """Shard each parameter as it is registered. The model's own code then initializes or loads it."""

    def on_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
        if type(parameter) in (nn.Parameter, Mirror) and not parameter.is_meta:
            shard_parameter(parameter, spec.own_shard(parameter), spec)

    with Changes() as changes, _with_first_ranks_generator(spec.everyone):
        changes.enter_context(register_module_parameter_registration_hook(on_parameter))
        # transformers' threads would read, and convert, the whole file ahead of their consumer.
        changes.environ(HF_DEACTIVATE_ASYNC_LOAD="1")
        yield


def materialize(model: nn.Module, group: Group, spec: ShardSpec | None, will_load: bool = False) -> None:
    """Give values to all that is on the meta device. With `will_load`, what a checkpoint holds needs none."""
    absent = {name: tensor for name, tensor in tensors_of(model).items() if tensor.is_meta}
    if not absent:
        return
    is_planned = group.backend.host == "meta"
    first_values = None if is_planned else FirstValues(model, model.state_dict().keys() if will_load else ())
    for tensor in absent.values():
        device = group.backend.host if isinstance(tensor, nn.Parameter) else "cpu"
        if spec is not None and isinstance(tensor, nn.Parameter):
            shard_parameter(
                tensor,
                torch.zeros(spec.chunking(tensor.shape).shard_shape, dtype=tensor.dtype, device=device),
                spec,
            )
        elif device != "meta":
            # NaN, so that any write changes it.
            unset = torch.nan if tensor.is_floating_point() and not is_planned else 0
            values = torch.full(tensor.shape, unset, dtype=tensor.dtype, device=device)
            swap(tensor, nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values)
    if first_values is not None:
        with _with_first_ranks_generator(group), torch.no_grad():
            first_values.give(group.broadcast)


def make_whole(model: nn.Module, group: Group) -> None:
    """Give a model plain, whole tensors, whether it is on the meta device or an earlier run sharded it."""
    unshard([each for each in model.parameters() if isinstance(each, ShardedTensor)])
    materialize(model, group, None)
