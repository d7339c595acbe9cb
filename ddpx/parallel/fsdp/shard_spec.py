"""How a tensor is split into shards, gathered again, and how its gradient is averaged into shards.

The split depends only on the shape and the number of ranks. It runs along one dimension, so that a shard is a
block of the whole tensor, as checkpoints and safetensors expect. The last shards are padded with zeros.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ddpx.collectives.group import Group, watching
from ddpx.errors import DDPXError
from ddpx.padding import pad
from ddpx.transport import as_bytes
from ddpx.wrapper_tensor import has_strides

Shape = tuple[int, ...]
# Where no call overlaps, a shard of this many elements travels alone, which saves two copies.
_LARGE = 2**19


class Chunking(NamedTuple):
    """Each shard has `rows` entries along `dim`. A scalar is split as a vector of one element."""

    dim: int
    rows: int
    shard_shape: Shape


@functools.lru_cache(4096)
def _chunking(shape: Shape, ranks: int) -> Chunking:
    """Along the first dimension, unless that would pad by more than an eighth, and another by less."""
    padding = [max(-length % ranks / max(length, 1), 1 / 8) for length in shape]
    dim = padding.index(min(padding))
    rows = math.ceil(shape[dim] / ranks)
    return Chunking(dim, rows, (*shape[:dim], rows, *shape[dim + 1 :]))


def check_group_size(option: str, size: int | None, ranks: int) -> None:
    if size is not None and (type(size) is not int or size < 1 or ranks % size):
        raise DDPXError(f"{option}={size!r} does not divide the {ranks} ranks.")


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


@contextlib.contextmanager
def _as_plain_tensors() -> Iterator[None]:
    """Tensors made in inference mode have no version counter, by which a write to them would show."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class ShardSpec:
    """The `size` neighbouring ranks of a shard group hold one copy between them. Other groups repeat it."""

    def __init__(self, everyone: Group, size: int | None = None, option: str = "fsdp_group_size") -> None:
        check_group_size(option, size, everyone.size)
        self.size = size or everyone.size
        grid = torch.arange(everyone.size, device="cpu").view(-1, self.size)
        self.everyone, self.backend = everyone, everyone.backend
        self.shard_group = everyone.subgroup(grid.tolist()).queued()
        self.replicate_group = everyone.subgroup(grid.T.tolist()).queued()
        self.own_row = self.backend.row_picker(self.shard_group.index)
        # How often a tensor that is no parameter has been given another shard. Recordings are guarded by it.
        self.assignments = 0

    def __deepcopy__(self, memo: object) -> "ShardSpec":
        return self

    def chunking(self, shape: Sequence[int]) -> Chunking:
        return _chunking(tuple(shape) or (1,), self.size)

    def own_span(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """This rank's shard without its padding, as the dimension, start and length that `narrow` takes."""
        dim, rows, _ = self.chunking(shape)
        length = (tuple(shape) or (1,))[dim]
        start = min(self.shard_group.index * rows, length)
        return dim, start, min(rows, length - start)

    @_as_plain_tensors()
    def own_shard(self, whole: Tensor) -> Tensor:
        """A copy of this rank's shard. On the host, the rest of `whole` is not read."""
        shape, whole = self.chunking(whole.shape).shard_shape, whole.detach()
        if not has_strides(whole):
            return torch.view_copy(self.own_row(self.to_rows(whole)), shape)
        (dim, start, length), shard = self.own_span(whole.shape), whole.new_zeros(shape)
        shard.narrow(dim, 0, length).copy_(torch.atleast_1d(whole).narrow(dim, start, length))
        return shard

    def gather(self, shards: Sequence[Tensor], shapes: Sequence[Shape], name: str) -> list[Tensor]:
        return self.begin_gathering(shards, shapes, name)()

    def begin_gathering(
        self, shards: Sequence[Tensor], shapes: Sequence[Shape], name: str
    ) -> Callable[[], list[Tensor]]:
        """Returns a function that waits for the whole tensors. They are no views, and count versions."""
        # Only real memory can be viewed as another dtype.
        batches = self._batches(shards, by_dtype=not has_strides(shards[0]))
        with _as_plain_tensors():
            begun = [self._begin_one_gather([shards[index] for index in batch], name) for batch in batches]

        def finish() -> list[Tensor]:
            with _as_plain_tensors():
                rows = (each for wait in begun for each in wait())
                by_index = dict(zip(itertools.chain(*batches), rows, strict=True))
                return [self.from_rows(by_index[index], shape) for index, shape in enumerate(shapes)]

        return finish

    def _begin_one_gather(self, shards: list[Tensor], name: str) -> Callable[[], list[Tensor]]:
        """Shards of several dtypes, the widest first, travel as bytes."""
        dtypes = [shard.dtype for shard in shards]
        flats = [as_bytes(shard) if len(set(dtypes)) > 1 else shard.reshape(-1) for shard in shards]
        sizes = list(map(len, flats))
        if len(set(dtypes)) > 1:  # Each rank's row must start where the widest dtype may.
            flats.append(flats[0].new_zeros(-sum(sizes) % dtypes[0].itemsize))
        flat = _joined(flats, 0)
        label = f"gathering {name} (every rank must use sharded tensors together), {len(flat)} {flat.dtype}"
        with watching(None):
            wait = self.shard_group.begin_gathering(flat, label, in_background=self.overlaps)
        lengths = list(map(len, flats))

        def finish() -> list[Tensor]:
            rows = zip(wait().split(lengths, 1), dtypes, strict=False)
            return [each if each.dtype == dtype else each.view(dtype) for each, dtype in rows]

        return finish

    def begin_averaging(self, wholes: Sequence[Tensor], name: str) -> Callable[[], list[Tensor]]:
        """Returns a function that waits for this rank's shard of each tensor's mean over all ranks."""
        rows = list(map(self.to_rows, wholes))
        shapes = [self.chunking(whole.shape).shard_shape for whole in wholes]
        outlines = [torch.empty(each.shape[1], dtype=each.dtype, device="meta") for each in rows]
        begun = []
        for batch in self._batches(outlines, by_dtype=True):
            sent = _joined([rows[index] for index in batch], 1)
            label = f"averaging {name} (every rank must use the same parameters), {sent.numel()} {sent.dtype}"
            wait = self.shard_group.begin_reducing(
                "reduce_scatter", sent, in_background=self.overlaps, label=label
            )
            begun.append((batch, wait))

        def finish() -> list[Tensor]:
            shards: dict[int, Tensor] = {}
            for batch, wait in begun:
                total = self.replicate_group.all_reduce(wait()) if self.replicate_group.size > 1 else wait()
                mean = total.div_(total.new_full((), self.everyone.size))
                shards.update(zip(batch, self.backend.split(mean, [shapes[i] for i in batch]), strict=True))
            return [shards[index] for index in range(len(shapes))]

        return finish

    @property
    def overlaps(self) -> bool:
        return self.shard_group.transport.overlaps

    def _batches(self, shards: Sequence[Tensor], by_dtype: bool) -> list[list[int]]:
        """The indexes that share a collective. The largest comes last, since only the last can overlap."""
        largest = math.inf if self.overlaps else _LARGE
        together: dict[object, list[int]] = {}
        for index, shard in enumerate(shards):
            key = index if shard.numel() >= largest else shard.dtype if by_dtype else None
            together.setdefault(key, []).append(index)
        batches = [sorted(batch, key=lambda index: -shards[index].itemsize) for batch in together.values()]
        return sorted(batches, key=lambda batch: sum(shards[index].nbytes for index in batch))

    def to_rows(self, whole: Tensor) -> Tensor:
        """A matrix with each rank's flattened shard as a row."""
        dim, rows, shape = self.chunking(whole.shape)
        padded = pad(torch.atleast_1d(whole.detach()), dim, rows * self.size)
        return padded.unflatten(dim, (self.size, rows)).movedim(dim, 0).reshape(self.size, math.prod(shape))

    def from_rows(self, rows: Tensor, shape: Shape) -> Tensor:
        """The reverse of `to_rows`. The result is no view."""
        dim, _, shard_shape = self.chunking(shape)
        padded = rows.reshape(self.size, *shard_shape).movedim(0, dim).flatten(dim, dim + 1)
        whole = padded.narrow(dim, 0, (shape or (1,))[dim])
        if not has_strides(whole):
            return torch.view_copy(whole, shape)
        return whole.contiguous().view(shape).data
