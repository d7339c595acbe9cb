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


class Chunking(NamedTuple):
    """A scalar is cut as a vector of one element."""

    dim: int
    rows: int
    shard_shape: Shape


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


@contextlib.contextmanager
def _as_plain_tensors() -> Iterator[None]:
    """Those made in inference mode have no version counter, by which a write to them would show."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class ShardSpec:
    """Neighbouring ranks, `size` of them, hold one copy between them. The other groups repeat it."""

    def __init__(self, everyone: Group, size: int | None = None) -> None:
        self.size = everyone.size if size is None else size
        if type(self.size) is not int or self.size < 1 or everyone.size % self.size:
            raise DDPXError(f"fsdp_group_size={size!r} does not divide the {everyone.size} ranks.")
        grid = torch.arange(everyone.size, device="cpu").view(-1, self.size)
        self.everyone, self.backend = everyone, everyone.backend
        self.shard_group = everyone.subgroup(grid.tolist()).queued()
        self.replicate_group = everyone.subgroup(grid.T.tolist()).queued()
        self._own_row = self.backend.row_picker(self.shard_group.index)
        # How often a tensor that is no parameter has been given another part. Recordings are guarded by it.
        self.assignments = 0

    def __deepcopy__(self, memo: object) -> "ShardSpec":
        return self

    def chunking(self, shape: Sequence[int]) -> Chunking:
        """Along the first dimension, unless that would pad by more than an eighth, and another by less."""
        shape = tuple(shape) or (1,)
        padding = [max(-length % self.size / max(length, 1), 1 / 8) for length in shape]
        dim = padding.index(min(padding))
        rows = math.ceil(shape[dim] / self.size)
        return Chunking(dim, rows, (*shape[:dim], rows, *shape[dim + 1 :]))

    def own_span(self, shape: Sequence[int]) -> tuple[int, int]:
        """Where this rank's part starts along the cut, and its length without the padding."""
        chunking = self.chunking(shape)
        length = (tuple(shape) or (1,))[chunking.dim]
        start = min(self.shard_group.index * chunking.rows, length)
        return start, min(chunking.rows, length - start)

    def own_shard(self, whole: Tensor) -> Tensor:
        """A new tensor. On the host, no other part of `whole` is touched."""
        chunking, whole = self.chunking(whole.shape), whole.detach()
        if whole.device.type == "xla":
            return torch.view_copy(self._own_row(self._rows(whole)), chunking.shard_shape)
        start, length = self.own_span(whole.shape)
        shard = whole.new_zeros(chunking.shard_shape)
        shard.narrow(chunking.dim, 0, length).copy_(
            torch.atleast_1d(whole).narrow(chunking.dim, start, length)
        )
        return shard

    def gather(self, shards: Sequence[Tensor], shapes: Sequence[Shape], name: str) -> list[Tensor]:
        return self.begin_gathering(shards, shapes, name)()

    def begin_gathering(
        self, shards: Sequence[Tensor], shapes: Sequence[Shape], name: str
    ) -> Callable[[], list[Tensor]]:
        """Return what waits for the whole tensors. None is a view, and each has a version counter."""
        # XLA cannot view one dtype as another.
        batches = self._batches(shards, by_dtype=shards[0].device.type == "xla")
        with _as_plain_tensors():
            begun = [self._begin_one_gather([shards[index] for index in batch], name) for batch in batches]

        def finish() -> list[Tensor]:
            with _as_plain_tensors():
                rows = (each for wait in begun for each in wait())
                by_index = dict(zip(itertools.chain(*batches), rows, strict=True))
                return [self._whole(by_index[index], shape) for index, shape in enumerate(shapes)]

        return finish

    def _begin_one_gather(self, shards: list[Tensor], name: str) -> Callable[[], list[Tensor]]:
        """Parts of several dtypes, the widest first, travel as bytes."""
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
        """Return what waits for this rank's part of each tensor's mean over all ranks."""
        rows, shapes = (
            list(map(self._rows, wholes)),
            [self.chunking(whole.shape).shard_shape for whole in wholes],
        )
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
        """Those that travel together, with the most last. Of a chain of calls, only the last can overlap."""
        largest = math.inf if self.overlaps else _LARGE
        together: dict[object, list[int]] = {}
        for index, shard in enumerate(shards):
            key = index if shard.numel() >= largest else shard.dtype if by_dtype else None
            together.setdefault(key, []).append(index)
        batches = [sorted(batch, key=lambda index: -shards[index].itemsize) for batch in together.values()]
        return sorted(batches, key=lambda batch: sum(shards[index].nbytes for index in batch))

    def _rows(self, whole: Tensor) -> Tensor:
        """Each rank's part, flat."""
        chunking, whole = self.chunking(whole.shape), torch.atleast_1d(whole.detach())
        if padding := chunking.rows * self.size - whole.shape[chunking.dim]:
            shape = (
                *chunking.shard_shape[: chunking.dim],
                padding,
                *chunking.shard_shape[chunking.dim + 1 :],
            )
            whole = torch.cat([whole, whole.new_zeros(shape)], chunking.dim)
        stacked = whole.unflatten(chunking.dim, (self.size, chunking.rows)).movedim(chunking.dim, 0)
        return stacked.reshape(self.size, math.prod(chunking.shard_shape))

    def _whole(self, rows: Tensor, shape: Shape) -> Tensor:
        chunking = self.chunking(shape)
        padded = (
            rows.reshape(self.size, *chunking.shard_shape)
            .movedim(0, chunking.dim)
            .flatten(chunking.dim, chunking.dim + 1)
        )
        whole = padded.narrow(chunking.dim, 0, (shape or (1,))[chunking.dim])
        return (
            torch.view_copy(whole, shape)
            if whole.device.type == "xla"
            else whole.contiguous().view(shape).data
        )
