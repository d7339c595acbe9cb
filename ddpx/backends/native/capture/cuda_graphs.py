"""Runs each piece of a tape as a CUDA graph, whose kernels read and write fixed addresses.

All that needs CUDA itself is behind `Driver`. The graphs of all steps share one pool of memory, which holds
nothing between replays: inputs that move are copied in, and results are copied out.
"""

import collections
import contextlib
import functools
import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.native.capture.program import Piece, Values
from ddpx.backends.native.capture.tape import Layout, Tape, Value
from ddpx.backends.native.capture.tensors import storage_of

_MOST_PROGRAMS = 64
# An input is copied in once it has moved more often than this, and once more for so many calls.
_FREE_MOVES, _CALLS_A_MOVE = 2, 256


class Driver(ABC):
    @abstractmethod
    def new_pool(self) -> None:
        """No graph of the present pool is left."""

    @abstractmethod
    def capturing(self) -> contextlib.AbstractContextManager[Any]:
        """Around the captures of one step's pieces."""

    @abstractmethod
    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Note the kernels that `launch` launches, run none of them, and return what runs them."""

    @abstractmethod
    def has_room(self) -> bool:
        """Whether a step that is not replayed would still fit beside the pool."""


class NoRoom(Exception):
    pass


class Pool:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.programs: weakref.WeakKeyDictionary[Any, Captured] = weakref.WeakKeyDictionary()
        # Operators that wait for the device inside their kernel, and so stay outside the graphs.
        self.synchronizing: set[Any] = set()


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator is free to give to a later piece."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to."""
    strides = tensor.stride()
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


class _Copy:
    """Copies between lists of tensors that have these layouts, with one launch for each dtype."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        groups = collections.defaultdict(list)
        for index, layout in enumerate(layouts):
            groups[layout.dtype, 0 in layout.strides].append(index)
        self._groups = [(indexes, is_expanded) for (_, is_expanded), indexes in groups.items()]

    def __call__(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for indexes, is_expanded in self._groups:
            pair: Any = [list(map(tensors.__getitem__, indexes)) for tensors in (targets, sources)]
            torch._foreach_copy_(
                *([list(map(_without_repeats, each)) for each in pair] if is_expanded else pair)
            )


class ResultBuffers:
    """Memory for one step's results, which serves again once the caller has let go of it.

    Gradients thus keep their addresses, and the graphs that accumulate into them need no copies.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[Layout, int], tuple[Tensor, torch.UntypedStorage]] = {}

    @staticmethod
    def keys(layouts: Sequence[Layout]) -> list[tuple[Layout, int]]:
        """Graphs for different shapes of batch have the same gradients, and so the same keys."""
        counters: dict[Layout, Iterator[int]] = collections.defaultdict(itertools.count)
        return [(layout, next(counters[layout])) for layout in layouts]

    def take(self, key: tuple[Layout, int]) -> Tensor:
        kept, _ = self._kept.get(key, (None, None))
        # Both the tensor and the storage's one Python object count as users.
        if kept is None or torch._C._storage_Use_Count(storage_of(kept)) > 2:
            kept = key[0].empty()
            self._kept[key] = kept, kept.untyped_storage()
        return kept.data

    def clear(self) -> None:
        self._kept.clear()


class Captured:
    """The graphs of one step's pieces, for inputs that lie where they do in `values`, but for `moving`."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        results: Sequence[Value],
        values: Values,
        moving: list[Value],
        driver: Driver,
    ) -> None:
        written = {base for piece in pieces for node in piece.nodes for base in node.writes}
        in_graphs = {each for piece in pieces if not piece.is_host_call for each in piece.inputs}
        # The tensors in the pool that anything but a graph uses.
        self._static: Values = {}
        self._stages: list[Callable[[Values], None]] = []
        owned, in_pool, arriving, kept = dict(values), set(), list(moving), []

        def launch(piece: Piece) -> None:
            for value in arriving:
                owned[value.number] = value.layout.empty()  # type: ignore[union-attr]
                self._static[value.number] = unowned(owned[value.number])
                if value in written and value in moving:
                    kept.append(owned[value.number])
            arriving.clear()
            piece.run(owned)

        def expose(bases: Collection[Value]) -> None:
            self._static.update(
                {each.number: unowned(owned[each.number]) for each in bases if each in in_pool}
            )

        for piece in pieces:
            if piece.is_host_call:
                expose(piece.inputs)
                for number in piece.spent:
                    owned.pop(number, None)
                arriving += (made := [each for each in piece.outputs if each in in_graphs])
                self._stages.append(functools.partial(self._on_host, piece, made))
            else:
                replay = driver.capture(functools.partial(launch, piece))
                self._stages.append(lambda _, replay=replay: replay())  # type: ignore[misc]
                in_pool.update(piece.outputs)
        bases = list(dict.fromkeys(each.base for each in results))
        expose(bases)
        self._moving, self._returning = _Group(moving), _Group([each for each in moving if each in written])
        self._results = _Group([each for each in bases if each.number in self._static and each not in moving])
        self._keys = ResultBuffers.keys(self._results.layouts)

    def _on_host(self, piece: Piece, made: list[Value], values: Values) -> None:
        piece.run(values)
        for value in made:
            values[value.number] = self._static[value.number].copy_(values[value.number])

    def run(self, values: Values, buffers: ResultBuffers) -> None:
        static, moving, returning, results = self._static, self._moving, self._returning, self._results
        given = dict(zip(moving.numbers, moving.of(values), strict=True))
        moving.copy(moving.of(static), moving.of(given))
        values.update(static)
        for stage in self._stages:
            stage(values)
        returning.copy(returning.of(given), returning.of(static))
        results.copy(taken := list(map(buffers.take, self._keys)), results.of(static))
        values.update(given)
        values.update(zip(results.numbers, taken, strict=True))


class _Group:
    def __init__(self, members: Sequence[Value]) -> None:
        self.numbers = [each.number for each in members]
        self.layouts: list[Any] = [each.layout for each in members]
        self.copy = _Copy(self.layouts)

    def of(self, values: Values) -> list[Tensor]:
        return list(map(values.__getitem__, self.numbers))


class GraphedPieces:
    """Learns which inputs move, and captures once the others have stayed where they were for two calls."""

    def __init__(self, pieces: Sequence[Piece], tape: Tape, pool: Pool) -> None:
        self._pieces, self._tape, self._pool = pieces, tape, pool
        made = {each for piece in pieces for each in piece.outputs}
        used = dict.fromkeys(each for piece in pieces if not piece.is_host_call for each in piece.inputs)
        self._moving = [each for each in used if each in tape.arguments and each not in tape.overlapping]
        self._members = [each for each in used if each not in made and each not in self._moving]
        self._fixed = _Group(self._members)
        self._moves, self._calls = collections.Counter[Value](), 0
        self._last: list[int] | None = None
        self._captured_at: list[int] | None = None

    def prepare(self, values: Values) -> "Captured | None":
        """The graphs for these inputs, if it is time for them. It runs nothing, whatever a capture raises."""
        last, self._calls = self._last, self._calls + 1
        addresses = self._last = list(map(Tensor.data_ptr, self._fixed.of(values)))
        if addresses == self._captured_at and self in self._pool.programs:
            return self._pool.programs[self]
        is_captured = last is not None and self._has_settled(last, addresses) and self._capture(values)
        return self._pool.programs[self] if is_captured else None

    def _has_settled(self, last: list[int], addresses: list[int]) -> bool:
        moved = [
            value for value, *pair in zip(self._members, last, addresses, strict=True) if pair[0] != pair[1]
        ]
        self._moves.update(moved)
        most = _FREE_MOVES + self._calls // _CALLS_A_MOVE
        restless = {each for each in moved if self._moves[each] > most and each not in self._tape.overlapping}
        if restless:
            self._moving += [each for each in self._members if each in restless]
            staying = [pair for pair in zip(self._members, addresses, strict=True) if pair[0] not in restless]
            self._members, self._last = [each for each, _ in staying], [address for _, address in staying]
            self._fixed, self._captured_at = _Group(self._members), None
        return len(restless) == len(moved)

    def _capture(self, values: Values) -> bool:
        pool = self._pool
        pool.programs.pop(self, None)
        if len(pool.programs) >= _MOST_PROGRAMS:
            return False
        if not pool.programs:
            pool.driver.new_pool()
        with pool.driver.capturing():
            pool.programs[self] = Captured(
                self._pieces, self._tape.results, values, self._moving, pool.driver
            )
        if not pool.driver.has_room():
            raise NoRoom
        self._captured_at = self._last
        return True
