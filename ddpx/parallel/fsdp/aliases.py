"""Plain tensors and arrays that would share a sharded tensor's memory, if it had any.

Such a tensor becomes a `Mirror` of the shard. What is written to a numpy array is copied before each use.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ddpx import trace
from ddpx.errors import DDPXError
from ddpx.optim import mirror
from ddpx.wrapper_tensor import has_strides, storage_of, version_of

# By the identity of a shard. A link lives as long as a mirror that has it.
_links: dict[int, weakref.ref[mirror.Link]] = {}
# The last step that has the guard on mirrors, which one step needs only once.
_guarded: Callable[[], trace.Trace | None] = lambda: None  # noqa: E731
# For a shard: what to call before each use of it, with the name of the tensor that uses it.
_before_use = WeakIdKeyDictionary()


class _Shard:
    """A mirror's source. It holds the shard weakly, so the link ends when no sharded tensor has it."""

    # The shard, if its tensor has dropped it while the mirrors still have older values.
    unread: Tensor | None = None

    def __init__(self, tensor: Any) -> None:
        self.shard, self.tensor = weakref.ref(tensor.shards["value"]), weakref.ref(tensor.base)
        self._kind, self._shape, self._spec, self._label = (
            type(tensor),
            tensor.shape,
            tensor.spec,
            tensor.label,
        )

    def user(self) -> Any:
        """The sharded tensor that it was made for, while that has this shard."""
        tensor: Any = self.tensor()
        return tensor if type(tensor) is self._kind and tensor.shards["value"] is self.shard() else None

    def _sharded(self) -> Any:
        if (user := self.user()) is not None:
            return user.data
        made = self._kind.of(self.shard(), self._shape, self._spec)
        made.label = self._label
        return made

    def stamp(self) -> Hashable:
        return None if (shard := self.shard()) is None else (id(shard), version_of(shard))

    def read(self) -> Tensor:
        values, self.unread = self._sharded().gathered(), None
        return values

    def write(self, values: Tensor) -> None:
        self._sharded().keep(values)


def link_of(shard: Tensor) -> Any:
    link: Any = _links[id(shard)]() if id(shard) in _links else None
    return link if link is not None and link.source.shard() is shard else None


def _register(shard: Tensor, link: mirror.Link) -> None:
    key = id(shard)

    def forget(reference: Any) -> None:
        if _links.get(key) is reference:
            del _links[key]

    _links[key] = weakref.ref(link, forget)


def follow_tensors(
    holders: list[Tensor], links: list[mirror.Link], region: Tensor, sharded: Any
) -> mirror.Link:
    """Make `holders`, which share one storage, mirror `sharded` in that region of it.

    `links` are those that the storage has already.
    """
    holders = [each for each in holders if not any(each is link.region for link in links)]
    links[:] = [
        each for each in links if not isinstance(each.source, _Shard) or each.source.user() is not None
    ]
    link = mirror.Link(region, _Shard(sharded))
    for other in links:
        if isinstance(other.source, _Shard) and _overlap(other.region, link.region):
            raise DDPXError(
                f"{sharded.label} and {other.source.user().label} are sharded, and cannot share a part of "
                "their memory. Tie them as one object, or give one a clone()."
            )
    links.append(link)
    mirror.mark(holders, links)
    _register(sharded.shards["value"], link)
    return link


def _overlap(one: Tensor, other: Tensor) -> bool:
    if not (has_strides(one) and one.is_contiguous() and other.is_contiguous()):
        return False
    return max(one.data_ptr(), other.data_ptr()) < min(each.data_ptr() + each.nbytes for each in (one, other))


def mirrored_by(plain: Tensor) -> Any:
    """The sharded tensor of which `plain` mirrors just the whole, if there is one."""
    for link in mirror.links_of(plain):
        with torch._C.DisableTorchFunction():
            is_same = (
                plain.is_set_to(link.region) if has_strides(plain) else _both_fill_storage(plain, link.region)
            )
        if is_same and isinstance(link.source, _Shard) and (user := link.source.user()) is not None:
            return user
    return None


def _both_fill_storage(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one._base is None and one.nbytes == storage_of(one).nbytes()


def before_dropping(shard: Tensor) -> None:
    """It gathers nothing, since only some ranks may still have a mirror."""
    if (link := link_of(shard)) is not None and link.stamp != link.source.stamp():
        link.source.unread = shard


def relink(old: Tensor, new: Tensor) -> None:
    """A shard has moved, with the same values."""
    if (link := link_of(old)) is not None:
        was_fresh, link.source.shard = link.stamp == link.source.stamp(), weakref.ref(new)
        link.stamp = link.source.stamp() if was_fresh else None
        _register(new, link)


def _mirrored_storages() -> Hashable:
    links = (reference() for reference in list(_links.values()))
    return tuple(
        id(storage_of(each.region)) for each in links if each and not each.is_of_this_step and each.is_live()
    )


def before_use(shard: Tensor, label: str) -> None:
    global _guarded
    if (step := trace.current()) is not None and _guarded() is not step:
        # A step that was recorded with a plain tensor must be traced again once that is a mirror.
        trace.guard("the tensors that follow sharded ones", _mirrored_storages)
        _guarded = weakref.ref(step)
    if _before_use and (action := _before_use.get(shard)):
        action(shard, label)


def follow_array(array: Any, shard: Tensor, own_shard: Callable[[], Tensor]) -> None:
    """Copy the array's writes to the shard. Once the shard changes otherwise, the array becomes read-only."""
    alive, version = weakref.ref(array), shard._version

    def take(*_: Any) -> None:
        if shard._version == version:
            shard.data.copy_(own_shard())
        elif (stale := alive()) is not None:
            stale.flags.writeable = False

    def finish() -> None:
        take()
        if _before_use.get(shard) is take:
            del _before_use[shard]

    _before_use[shard] = take
    weakref.finalize(array, finish).atexit = False


def retire(shard: Tensor) -> None:
    """Refuse any further use of the shard that a tensor had before its data became a view of itself."""

    def refuse(shard: Tensor, label: str) -> None:
        raise DDPXError(
            f"This shares the memory that {label} had before its data became a view of itself. "
            "A sharded tensor cannot follow that: assign the view's clone()."
        )

    _before_use[shard] = refuse
