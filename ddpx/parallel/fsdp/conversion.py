"""Shards, moves and unshards parameters in place. Whatever shares their memory goes on following them."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.optim.mirror import links_of
from ddpx.parallel.fsdp import aliases
from ddpx.parallel.fsdp.holders import Holders, tensors_of_types
from ddpx.parallel.fsdp.probe import follow
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.swapping import make_plain, make_sharded
from ddpx.parallel.fsdp.tensor import ShardedTensor


def shard_parameter(parameter: Any, shard: Tensor, spec: ShardSpec, holders: Holders | None = None) -> Any:
    """Returns the link to the plain tensors that shared its memory, if there were any."""
    sharing = [] if parameter.is_meta else (holders or Holders()).of(parameter)
    others = [each for each in sharing if each is not parameter]
    with torch._C.DisableTorchFunction():
        region, links = parameter.detach(), links_of(parameter)
    make_sharded(parameter, ShardedTensor.of(shard, parameter.shape, spec))
    return aliases.follow_tensors(others, links, region, parameter) if others else None


def _views(parameters: Sequence[ShardedTensor]) -> dict[int, list[ShardedTensor]]:
    """By the identity of a shard, the other sharded tensors that have it."""
    own, views = set(map(id, parameters)), collections.defaultdict(list)
    for each in tensors_of_types({ShardedTensor}) if parameters else ():
        if id(each) not in own and "shards" in vars(each):
            views[id(each.shards["value"])].append(each)
    return views


def move(parameters: Sequence[ShardedTensor], moved: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter's shard by `moved(shard)`, which has the same values on some device."""
    views = _views(parameters)
    for parameter in parameters:
        old = parameter.local_shard()
        parameter.hold(new := moved(old))
        aliases.relink(old, new)
        for view in views.pop(id(old), ()):
            view.follow_move(parameter)


def unshard(parameters: Sequence[ShardedTensor]) -> None:
    """Make each plain and whole, on the host. Every rank must call this."""
    views = _views(parameters)
    for parameter in parameters:
        gradient, shard, whole = parameter.grad, parameter.local_shard(), parameter.on_host()
        gradient = gradient.on_host() if isinstance(gradient, ShardedTensor) else None
        if parameter.is_entire and (link := aliases.link_of(shard)) is not None:
            link.fill(whole)
            link.source.shard = lambda: None
            whole = link.region if link.region.is_cpu else whole
        for view in views.pop(id(shard), ()) if parameter.is_entire else ():
            if view.grad_fn is None:
                make_plain(view, follow(view.path, whole))
        make_plain(parameter, whole)
        parameter.grad = gradient
