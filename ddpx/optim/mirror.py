"""Plain tensors that stay equal to values which ddpx keeps elsewhere, such as in shards.

Under DDP such a tensor would share the memory of a weight or of optimizer state. Here it has its own. Before
each use it is refreshed if the source has changed, and what a use writes to it goes back to the source.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ddpx import trace
from ddpx.wrapper_tensor import needs_no_values, storage_of, version_of


class Source(Protocol):
    def stamp(self) -> Hashable:
        """Changes whenever the values do. None once they are gone, which ends the link."""

    def read(self) -> Tensor: ...

    def write(self, values: Tensor) -> None: ...


class Link:
    """Ties `region`, which has the source's values now, to that source."""

    def __init__(self, region: Tensor, source: Source) -> None:
        with torch._C.DisableTorchFunction():
            self.region = region.detach()
        self.source, self.stamp = source, source.stamp()
        self._step = weakref.ref(step) if (step := trace.current()) else None

    @property
    def is_of_this_step(self) -> bool:
        return self._step is not None and self._step() is not None and self._step() is trace.current()

    def is_live(self) -> bool:
        return self.source.stamp() is not None

    def refresh(self) -> None:
        if (stamp := self.source.stamp()) != self.stamp:
            self.fill(self.source.read())
            self.stamp = stamp

    def fill(self, values: Tensor) -> None:
        with torch.inference_mode(self.region.is_inference()), torch.no_grad():
            self.region.data.copy_(values)

    def write_back(self) -> None:
        self.source.write(self.region)
        self.stamp = self.source.stamp()


class Mirror(Tensor):
    """A tensor or parameter takes this class in place, and gets its own back once its last link has ended."""

    # One list for all the tensors that share a storage.
    links: list[Link]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if needs_no_values(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        with _refreshed(tree_leaves((args, kwargs))) as used:
            versions = [version_of(each) for each, _, _ in used]
            result = func(*args, **kwargs)
            for (each, storage, links), version in zip(used, versions, strict=True):
                if storage_of(each) is storage and (version is None or version_of(each) != version):
                    for link in links:
                        link.write_back()
        for each in () if func is Tensor.tolist else tree_leaves(result):
            if isinstance(each, np.ndarray) and used and not each.flags.owndata:
                each.flags.writeable = False  # A write to it would not reach the source.
            for _, storage, links in used:
                if type(each) is Tensor and storage_of(each) is storage:
                    mark([each], links)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with _refreshed([self]):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _refreshed([self]):
            # Another object, since pickle reads the attributes when this one has its links again.
            alias = self.detach().requires_grad_(self.requires_grad)
            alias.__class__, alias.__dict__ = type(self), dict(vars(self))
        return alias.__reduce_ex__(protocol)


def links_of(tensor: Tensor) -> list[Link]:
    return tensor.links if isinstance(tensor, Mirror) else []


def mark(tensors: Iterable[Any], links: list[Link]) -> None:
    for each in tensors:
        if type(each) is nn.Parameter:
            each._is_param = True  # type: ignore[attr-defined]
        each.__class__, each.links = Mirror, links


def unmark(tensor: Any) -> list[Link]:
    """Make a mirror plain again, and return the links that it had."""
    if type(tensor) is not Mirror:
        return []
    kind: Any = nn.Parameter if vars(tensor).pop("_is_param", False) else Tensor
    tensor.__class__ = kind
    return vars(tensor).pop("links")


def mirrored(copy: Tensor, source: Source) -> Tensor:
    """Make a new copy of the source's values follow it."""
    mark([copy], [Link(copy, source)])
    return copy


@contextlib.contextmanager
def _refreshed(values: list[Any]) -> Iterator[list[tuple[Tensor, Any, list[Link]]]]:
    """Within the block the mirrors among `values` are plain. Yields each with its storage and its links."""
    used = [(each, storage_of(each), unmark(each)) for each in values if type(each) is Mirror]
    try:
        for _, _, links in used:
            for link in filter(Link.is_live, links):
                if not link.is_of_this_step:
                    trace.prevent_replay("uses a tensor that follows a sharded one. Use a clone() of it")
                link.refresh()
            links[:] = filter(Link.is_live, links)
        yield [each for each in used if each[2]]
    finally:
        for each, storage, links in used:
            if links and type(each) in (Tensor, nn.Parameter) and storage_of(each) is storage:
                mark([each], links)
