"""Lend the host an object whose tensors are on the device, for code that cannot be a graph."""

import contextlib
import functools
import logging
import types
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddpx import trace
from ddpx.backend import Backend
from ddpx.nested import TiedCopies
from ddpx.parallel.fsdp.swapping import swap
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.patches import Changes

# Vocabularies and data sets are longer, and hold no tensor of the device's.
_MOST_ITEMS = 100_000
_MOST_STEPS_FROM_A_MODULE = 4
_SHARED = (type, types.ModuleType, types.FunctionType, logging.Logger, torch.optim.Optimizer)
Location = tuple[Any, Any, Any]


def _has_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(_has_tensors, value)))


def _locations(root: Any) -> Iterator[Location]:
    """The holder, key and value of each tensor, or tuple with tensors, that `root` reaches."""
    seen, waiting = set(), [(root, 0)]
    while waiting:
        value, steps = waiting.pop()
        steps = 0 if isinstance(value, nn.Module) else steps
        if id(value) in seen or steps > _MOST_STEPS_FROM_A_MODULE:
            continue
        seen.add(id(value))
        if isinstance(value, tuple):
            waiting += [(item, steps + 1) for item in value[:_MOST_ITEMS] if not isinstance(item, Tensor)]
            continue
        attributes = None if isinstance(value, _SHARED) else getattr(value, "__dict__", None)
        for holder in (value.data if isinstance(value, UserDict) else value, attributes):
            if isinstance(holder, dict | list) and len(holder) <= _MOST_ITEMS:
                for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                    if _has_tensors(item):
                        yield holder, key, item
                    if not isinstance(item, Tensor | str | int | float | None):
                        waiting.append((item, steps + 1))


def _leaves(locations: list[Location]) -> list[Tensor]:
    leaves = torch.utils._pytree.tree_leaves([value for _, _, value in locations])
    return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())


def _replace(locations: list[Location], by_id: dict[int, Tensor]) -> None:
    for holder, key, value in locations:
        holder[key] = torch.utils._pytree.tree_map_only(Tensor, lambda each: by_id.get(id(each), each), value)


def _like(original: Tensor, value: Tensor) -> Tensor:
    return (
        nn.Parameter(value, original.requires_grad) if isinstance(original, nn.Parameter) else value.detach()
    )


@contextlib.contextmanager
def _parts_on_host(tensors: list[ShardedTensor]) -> Iterator[None]:
    """Meanwhile their uses gather on the host."""
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            part = tensor.local_shard()
            before = tensor.hold(tensor.spec.backend.read([part])[0])
            stack.callback(tensor.shards.update, value=part)
            stack.callback(functools.partial(swap, tensor, before))
        yield


@contextlib.contextmanager
def visiting_host(work: str, root: Any, backend: Backend) -> Iterator[None]:
    """Put copies on the host in the places of all the device's tensors that `root` reaches.

    Afterwards each of those is back, with what was written to its copy, and new ones are uploaded.
    """
    locations = list(_locations(root))
    before = _leaves(locations)
    originals = [tensor for tensor in before if backend.holds(tensor)]
    with Changes() as changes:
        if (step := trace.current()) is not None:
            changes.set(step, "host_work", work)
        values = list(map(TiedCopies().share, originals, backend.read(originals)))
    sharded = [each for each in before if isinstance(each, ShardedTensor) and each.is_entire]
    copies = list(map(_like, originals, values))
    versions = [copy._version for copy in copies]
    _replace(locations, dict(zip(map(id, originals), copies, strict=True)))
    try:
        with backend.on_host(), _parts_on_host(sharded):
            yield
    finally:
        for original, copy, version in zip(originals, copies, versions, strict=True):
            if copy._version != version:
                backend.write(original, copy.detach())
        back = dict(zip(map(id, copies), originals, strict=True))
        known, locations = {*back, *map(id, before)}, list(_locations(root))
        new = [tensor for tensor in _leaves(locations) if tensor.is_cpu and id(tensor) not in known]
        _replace(locations, back | dict(zip(map(id, new), backend.upload(new), strict=True)))


def call_on_host(
    work: str,
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    backend: Backend,
) -> Any:
    """`function(*args, **kwargs)`, with its result on the device."""
    trace.prevent_replay(f"calls {work}, which runs on the host. Do that in a hook outside the step")
    call = [list(args), dict(kwargs), None]
    with visiting_host(work, call, backend):
        call[2] = function(*call[0], **call[1])  # type: ignore[misc,arg-type]
    return call[2]
