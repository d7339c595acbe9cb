"""Write to a slice whose bounds change from step to step, as CutMix and a MoCo queue do, in one graph.

A slice's bounds are part of the graph. So a write that has been seen to move becomes a `where` over the
whole tensor, whose mask is an input. Writes that stay in place keep their cheaper form.
"""

import collections
import contextlib
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.backends.xla.ops.corrections.value_checks import unchecked
from ddpx.backends.xla.runtime import lazy

_ALL = slice(None)


class _Read(NamedTuple):
    result: "weakref.ref[Tensor]"
    source: Tensor
    subscript: tuple[Any, ...]


def _for_each_dimension(index: Any, tensor: Tensor) -> tuple[Any, ...] | None:
    items = list(index) if isinstance(index, tuple) else [index]
    if any(item is None or isinstance(item, bool) for item in items):
        return None
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    rest = [item for item in items if item is not ...]
    full = (*rest[:at], *[_ALL] * (tensor.dim() - len(rest)), *rest[at:])
    return full if len(full) == tensor.dim() else None


def _ranges(index: tuple[Any, ...], shape: torch.Size) -> dict[int, range] | None:
    """For each dimension that is not taken whole. None unless all are plain slices or places."""
    ranges = {}
    for dim, (item, size) in enumerate(zip(index, shape, strict=True)):
        if isinstance(item, numbers.Integral) and -size <= int(item) < size:
            item = slice(int(item) % size, int(item) % size + 1)
        if not isinstance(item, slice) or item.step is not None:
            return None
        if not all(isinstance(end, numbers.Integral | None) for end in (item.start, item.stop)):
            return None
        if item != _ALL:
            ranges[dim] = range(size)[item]
    return ranges


def _along(dim: int, values: Tensor, rank: int) -> Tensor:
    return lazy.upload([values.view([-1 if i == dim else 1 for i in range(rank)])])[0]


class MovingSlices:
    """One for each step. A write is known by its line, and by how often the trace has been there."""

    def __init__(self) -> None:
        self._bounds: dict[tuple[str, int, torch.Size], dict[int, range] | None] = {}
        self._visits: collections.Counter[str] = collections.Counter()
        self._read: _Read | None = None
        # Why this trace compiles again, if it has met a write that moves for the first time.
        self.new_cause: str | None = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self._visits.clear()
        self.new_cause = None
        try:
            yield
        finally:
            self._read = None

    def call(self, line: Callable[[], str], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        read, self._read = self._read, None
        if function is Tensor.__setitem__ and lazy.on_device(args[0]) and self._write(line(), read, *args):
            return None
        result = function(*args, **kwargs)
        if function is Tensor.__getitem__ and (index := _for_each_dimension(args[1], args[0])):
            self._read = _Read(weakref.ref(result), args[0], index)
        return result

    def _write(self, line: str, read: _Read | None, target: Tensor, given: Any, value: Any) -> bool:
        index = _for_each_dimension(given, target)
        if not index or not (ranges := _ranges(index, target.shape)) or not target.numel():
            return False
        self._visits[line] += 1
        place = line, self._visits[line], target.shape
        before = self._bounds.setdefault(place, ranges)
        if before == ranges or (source := self._source(target, index, ranges, value, read)) is None:
            return False
        if before is not None:
            self._bounds[place] = None
            self.new_cause = (
                f"{line} writes to a slice that moves. From now on its bounds are inputs of the graph. "
                "A mask and torch.where would save this compile"
            )
        inside = torch.ones((), dtype=torch.bool, device=target.device)
        for dim, span in ranges.items():
            places = torch.arange(target.shape[dim], device="cpu")
            inside = inside & _along(dim, (places >= span.start) & (places < span.stop), target.dim())
        target.copy_(torch.where(inside, source.to(target.device, target.dtype), target))
        return True

    @staticmethod
    def _source(
        target: Tensor, index: tuple[Any, ...], ranges: dict[int, range], value: Any, read: _Read | None
    ) -> Tensor | None:
        """What has `value` in the slice's place, and broadcasts to the whole of `target`."""
        if isinstance(value, int | float):
            return torch.tensor(value, dtype=target.dtype, device="cpu")
        if not isinstance(value, Tensor):
            return None
        if read is not None and read.result() is value and read.source.shape == target.shape:
            # The same region of another tensor, perhaps of other rows. Its size changes too.
            same = [isinstance(read.subscript[d], slice) and read.subscript[d] == index[d] for d in ranges]
            rest = [item for dim, item in enumerate(read.subscript) if dim not in ranges]
            picks = [item for item in rest if not (isinstance(item, slice) and item == _ALL)]
            is_plain = all(isinstance(pick, Tensor) and pick.dim() == 1 for pick in picks) and len(picks) < 2
            if all(same) and is_plain:
                whole = read.source[
                    tuple(_ALL if d in ranges else item for d, item in enumerate(read.subscript))
                ]
                return whole if whole.shape == target.shape else None
        kept = [dim for dim, item in enumerate(index) if isinstance(item, slice)]
        region = [len(ranges[dim]) if dim in ranges else size for dim, size in enumerate(target.shape)]
        sizes = dict(zip(reversed(kept), reversed(value.shape), strict=False))
        if (
            value.dim() > len(kept)
            or not value.numel()
            or any(n not in (1, region[d]) for d, n in sizes.items())
        ):
            return None
        value = value.to(target.device).reshape([sizes.get(dim, 1) for dim in range(target.dim())])
        for dim, span in ranges.items():
            if value.shape[dim] > 1:
                rows = (torch.arange(target.shape[dim], device="cpu") - span.start).clamp(0, len(span) - 1)
                with unchecked():
                    value = value.index_select(dim, lazy.upload([rows])[0])
        return value
