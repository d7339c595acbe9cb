"""Move large tensors between the ranks of one host through memory that they share.

It carries data only. Ranks still meet over gloo, so a missing one is noticed as in any other call.
The memory has no name in any folder, so it ends with the last process that maps it, however that ends.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ddpx.transport import COMBINE

# Below this, one more meeting costs more than the socket's copies.
SMALLEST_BYTES = 2**18
# Small enough to be read back from the processor's cache.
_SLOT_BYTES = 2**22


def _map(process: int, descriptor: int, mark: int) -> mmap.mmap:
    # On another host, or in another container, these numbers name some other file, or none.
    if not os.readlink(path := f"/proc/{process}/fd/{descriptor}").startswith(f"/memfd:ddpx-{mark}"):
        raise FileNotFoundError(path)
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 2 * _SLOT_BYTES)


class SharedMemory:
    """Each rank writes to two slots in turn, so one meeting between writing and reading is enough.

    Tensors are flat, and no part is longer than the first. `meet` returns once every rank has called it.
    """

    def __init__(self, maps: Sequence[mmap.mmap], index: int) -> None:
        self._maps, self._index, self._rounds = maps, index, 0
        self._others = [other for other in range(len(maps)) if other != index]

    @classmethod
    def open(cls, index: int, all_gather: Callable[[list[int]], list[list[int]]]) -> "SharedMemory | None":
        """Returns None on every rank, unless each can map the memory of all the others."""
        mark, descriptor, maps = secrets.randbits(62), -1, []
        with contextlib.ExitStack() as closing:
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
                closing.callback(os.close, descriptor := os.memfd_create(f"ddpx-{mark}"))
                os.ftruncate(descriptor, 2 * _SLOT_BYTES)
            addresses = all_gather([os.getpid(), descriptor, mark])
            with contextlib.suppress(OSError, ValueError):
                maps = [_map(*address) for address in addresses]
            return cls(maps, index) if all(count for (count,) in all_gather([len(maps)])) else None

    def _next_slots(self, dtype: torch.dtype) -> list[Tensor]:
        self._rounds += 1
        count, offset = _SLOT_BYTES // dtype.itemsize, self._rounds % 2 * _SLOT_BYTES
        return [torch.frombuffer(each, dtype=dtype, count=count, offset=offset) for each in self._maps]

    def reduce_scatter(
        self, parts: Sequence[Tensor], result: Tensor, op: str, meet: Callable[[], object]
    ) -> None:
        """`result` may be this rank's own part."""
        length = _SLOT_BYTES // result.itemsize // len(self._others)

        def section(slots: list[Tensor], sender: int, receiver: int, count: int) -> Tensor:
            return slots[sender].narrow(0, length * (receiver - (receiver > sender)), count)

        for start in range(0, len(parts[0]), length):
            slots, span = self._next_slots(result.dtype), slice(start, start + length)
            for other in self._others:
                section(slots, self._index, other, len(piece := parts[other][span])).copy_(piece)
            meet()
            total = parts[self._index][span]
            for other in self._others:
                total = COMBINE[op](total, section(slots, other, self._index, len(total)), out=result[span])

    def fill_in(self, parts: Sequence[Tensor], meet: Callable[[], object]) -> None:
        """This rank's part is written already. Get the others from their ranks."""
        length = _SLOT_BYTES // parts[0].itemsize
        for start in range(0, len(parts[0]), length):
            slots, pieces = self._next_slots(parts[0].dtype), [part[start : start + length] for part in parts]
            slots[self._index][: len(pieces[self._index])].copy_(pieces[self._index])
            meet()
            for other in self._others:
                pieces[other].copy_(slots[other][: len(pieces[other])])
