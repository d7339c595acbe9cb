"""Tell the objects that a step made from those that it found. Only the latter need guards."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from typing import Any

# A collection empties the youngest generation, but costs more than listing so many objects once more.
_MOST_TO_LIST_AGAIN = 64


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Ages:
    """With the collector off, a new object is in its youngest generation. When in doubt, an object is old."""

    def __init__(self) -> None:
        gc.collect(1)
        # An id here may have passed to another object since, which is then new too.
        self.new: set[int] = set()
        self._old: dict[int, Any] = {}

    def is_old(self, value: Any) -> bool:
        if id(value) in self._old:
            return True
        if id(value) not in self.new and gc.is_tracked(value):
            self.note_the_new()
        if id(value) in self.new:
            return False
        self._old[id(value)] = value
        return True

    def note_the_new(self) -> None:
        """Call it before any other collection, which would move new objects to an older generation."""
        # In one call into C, so that no other thread can free a tensor while it is listed.
        self.new.update(map(id, itertools.chain.from_iterable(map(gc.get_objects, [0]))))
        if gc.get_count()[0] > _MOST_TO_LIST_AGAIN:
            gc.collect(0)

    def is_known_as_old(self, value: Any) -> bool:
        return id(value) in self._old

    def make_old(self, value: Any) -> None:
        """An old dictionary looks new once it is first asked for, or first holds a container."""
        self._old[id(value)] = value
