"""How a tensor is cut among ranks, put together again, and how its gradient is averaged into parts.

The cut depends on the shape and the number of ranks alone. It runs along one dimension, so that a part is a
block of the whole, as checkpoints and safetensors have them. The last parts are padded with zeros.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ddpx.collectives.group import Group, watching
from ddpx.errors import DDPXError
from ddpx.transport import as_bytes

Shape = tuple[int, ...]
# Where no call overlaps, a part of this many elements travels alone, which saves two copies.
_LARGE = 2**19


class Cut(NamedTuple):
    """A scalar is cut as a vector of one element."""

    dim: int
    rows: int
    part: Shape


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


@contextlib.contextmanager
def _as_plain_tensors() -> Iterator[None]:
    """Those made in inference mode have no version counter, by which a write to them would show."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Shards:
    """Neighbouring ranks, `size` of them, hold one copy between them. The other groups repeat it."""

    def __init__(self, everyone: Group, size: int | None = None) -> None:
        self.size = everyone.size if size is None else size
        if type(self.size) is not int or self.size < 1 or everyone.size % self.size:
            raise DDPXError(f"fsdp_group_size={size!r} does not divide the {everyone.size} ranks.")
        grid = torch.arange(everyone.size, device="cpu").view(-1, self.size)
        self.everyone, self.backend = everyone, everyone.backend
        self.holders = everyone.subgroup(grid.tolist()).queued()
        self.replicas = everyone.subgroup(grid.T.tolist()).queued()
        self._own_row = self.backend.row_picker(self.holders.index)
        # How often a tensor that is no parameter has been given another part. Recordings are guarded by it.
        self.assignments = 0

    def __deepcopy__(self, memo: object) -> "Shards":
        return self

    def cut(self, shape: Sequence[int]) -> Cut:
        """Along the first dimension, unless that would pad by more than an eighth, and another by less."""
        shape = tuple(shape) or (1,)
        padding = [max(-length % self.size / max(length, 1), 1 / 8) for length in shape]
        dim = padding.index(min(padding))
        rows = math.ceil(shape[dim] / self.size)
        return Cut(dim, rows, (*shape[:dim], rows, *shape[dim + 1 :]))

    def own_span(self, shape: Sequence[int]) -> tuple[int, int]:
        """Where this rank's part starts along the cut, and its length without the padding."""
        cut = self.cut(shape)
        length = (tuple(shape) or (1,))[cut.dim]
        start = min(self.holders.index * cut.rows, length)
        return start, min(cut.rows, length - start)

    def own_part(self, whole: Tensor) -> Tensor:
        """A new tensor. On the host, no other part of `whole` is touched."""
        cut, whole = self.cut(whole.shape), whole.detach()
        if whole.device.type == "xla":
            return torch.view_copy(self._own_row(self._rows(whole)), cut.part)
        start, length = self.own_span(whole.shape)
        part = whole.new_zeros(cut.part)
        part.narrow(cut.dim, 0, length).copy_(torch.atleast_1d(whole).narrow(cut.dim, start, length))
        return part

    def gather(self, parts: Sequence[Tensor], shapes: Sequence[Shape], name: str) -> list[Tensor]:
        return self.begin_gathering(parts, shapes, name)()

    def begin_gathering(
        self, parts: Sequence[Tensor], shapes: Sequence[Shape], name: str
    ) -> Callable[[], list[Tensor]]:
        """Return what waits for the whole tensors. None is a view, and each has a version counter."""
        # XLA cannot view one dtype as another.
        batches = self._batches(parts, by_dtype=parts[0].device.type == "xla")
        with _as_plain_tensors():
            begun = [self._begin_one_gather([parts[index] for index in batch], name) for batch in batches]

        def finish() -> list[Tensor]:
            with _as_plain_tensors():
                rows = (each for wait in begun for each in wait())
                by_index = dict(zip(itertools.chain(*batches), rows, strict=True))
                return [self._whole(by_index[index], shape) for index, shape in enumerate(shapes)]

        return finish

    def _begin_one_gather(self, parts: list[Tensor], name: str) -> Callable[[], list[Tensor]]:
        """Parts of several dtypes, the widest first, travel as bytes."""
        dtypes = [part.dtype for part in parts]
        flats = [as_bytes(part) if len(set(dtypes)) > 1 else part.reshape(-1) for part in parts]
        sizes = list(map(len, flats))
        if len(set(dtypes)) > 1:  # Each rank's row must start where the widest dtype may.
            flats.append(flats[0].new_zeros(-sum(sizes) % dtypes[0].itemsize))
        flat = _joined(flats, 0)
        label = f"gathering {name} (every rank must use sharded tensors together), {len(flat)} {flat.dtype}"
        with watching(None):
            wait = self.holders.begin_gathering(flat, label, in_background=self.overlaps)
        lengths = list(map(len, flats))

        def finish() -> list[Tensor]:
            rows = zip(wait().split(lengths, 1), dtypes, strict=False)
            return [each if each.dtype == dtype else each.view(dtype) for each, dtype in rows]

        return finish

    def begin_averaging(self, wholes: Sequence[Tensor], name: str) -> Callable[[], list[Tensor]]:
        """Return what waits for this rank's part of each tensor's mean over all ranks."""
        rows, shapes = list(map(self._rows, wholes)), [self.cut(whole.shape).part for whole in wholes]
        outlines = [torch.empty(each.shape[1], dtype=each.dtype, device="meta") for each in rows]
        begun = []
        for batch in self._batches(outlines, by_dtype=True):
            sent = _joined([rows[index] for index in batch], 1)
            label = f"averaging {name} (every rank must use the same parameters), {sent.numel()} {sent.dtype}"
            wait = self.holders.begin_reducing(
                "reduce_scatter", sent, in_background=self.overlaps, label=label
            )
            begun.append((batch, wait))

        def finish() -> list[Tensor]:
            parts: dict[int, Tensor] = {}
            for batch, wait in begun:
                total = self.replicas.all_reduce(wait()) if self.replicas.size > 1 else wait()
                mean = total.div_(total.new_full((), self.everyone.size))
                parts.update(zip(batch, self.backend.split(mean, [shapes[i] for i in batch]), strict=True))
            return [parts[index] for index in range(len(shapes))]

        return finish

    @property
    def overlaps(self) -> bool:
        return self.holders.transport.overlaps

    def _batches(self, parts: Sequence[Tensor], by_dtype: bool) -> list[list[int]]:
        """Those that travel together, with the most last. Of a chain of calls, only the last can overlap."""
        largest = math.inf if self.overlaps else _LARGE
        together: dict[object, list[int]] = {}
        for index, part in enumerate(parts):
            key = index if part.numel() >= largest else part.dtype if by_dtype else None
            together.setdefault(key, []).append(index)
        batches = [sorted(batch, key=lambda index: -parts[index].itemsize) for batch in together.values()]
        return sorted(batches, key=lambda batch: sum(parts[index].nbytes for index in batch))

    def _rows(self, whole: Tensor) -> Tensor:
        """Each rank's part, flat."""
        cut, whole = self.cut(whole.shape), torch.atleast_1d(whole.detach())
        if padding := cut.rows * self.size - whole.shape[cut.dim]:
            shape = (*cut.part[: cut.dim], padding, *cut.part[cut.dim + 1 :])
            whole = torch.cat([whole, whole.new_zeros(shape)], cut.dim)
        stacked = whole.unflatten(cut.dim, (self.size, cut.rows)).movedim(cut.dim, 0)
        return stacked.reshape(self.size, math.prod(cut.part))

    def _whole(self, rows: Tensor, shape: Shape) -> Tensor:
        cut = self.cut(shape)
        padded = rows.reshape(self.size, *cut.part).movedim(0, cut.dim).flatten(cut.dim, cut.dim + 1)
        whole = padded.narrow(cut.dim, 0, (shape or (1,))[cut.dim])
        return (
            torch.view_copy(whole, shape)
            if whole.device.type == "xla"
            else whole.contiguous().view(shape).data
        )
