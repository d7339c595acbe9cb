"""Finds the Python objects of tensors, for which torch has no call, through the garbage collector."""

import collections
import functools
import gc
import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from ddpx import trace
from ddpx.optim.mirror import Mirror


def tensors_of_types(types: set[type], generation: int | None = None) -> list[Any]:
    """The live tensors of exactly these types, in one generation or in all.

    The collector also lists tensors that another thread has begun to free, and that wait only for the GIL.
    So a single call into C drops those, which have no users, and makes Python an owner of the rest.
    """
    objects: list[Any] = []
    tensors: list[Any] = []
    native: Any = Tensor
    is_wanted = map(types.__contains__, map(type, objects))
    steps = [
        (objects.extend, itertools.chain.from_iterable(map(gc.get_objects, [generation]))),
        (
            tensors.extend,
            itertools.filterfalse(
                native._fix_weakref, filter(native._use_count, itertools.compress(objects, is_wanted))
            ),
        ),
        (objects.clear,),
    ]
    with trace.unobserved(), torch._C.DisableTorchFunction():
        collections.deque(itertools.starmap(operator.call, steps), maxlen=0)
    return tensors


class Holders:
    """Finds the plain tensors that share a storage. It searches only until torch's count of them is met."""

    def __init__(self) -> None:
        self._found: dict[int, dict[int, Tensor]] = collections.defaultdict(dict)
        search = functools.partial(tensors_of_types, {Tensor, nn.Parameter, Mirror})
        self._generations = map(search, range(3))

    def of(self, tensor: Tensor) -> list[Tensor]:
        """With `tensor` itself."""
        native: Any = torch._C
        with native.DisableTorchFunction():
            key = native._storage_id(tensor)
            found = self._found[key]
            found.update((id(each), each) for each in (tensor, tensor._base) if each is not None)
            while (
                len(found) < native._storage_Use_Count(key)
                and (more := next(self._generations, None)) is not None
            ):
                for each in more:
                    if native._has_storage(each) and not native._functorch.is_functorch_wrapped_tensor(each):
                        self._found[native._storage_id(each)][id(each)] = each
            # Some may have been sharded since the search.
            return [
                each
                for each in found.values()
                if type(each) in (Tensor, nn.Parameter, Mirror) and native._storage_id(each) == key
            ]
