"""Tell the objects that a step made from those that it found. Only the latter need guards."""

import gc
import itertools
from typing import Any


class Ages:
    """With the collector off, a new object is in its youngest generation. When in doubt, an object is old."""

    def __init__(self) -> None:
        gc.collect(1)
        # A number here may have passed to another object since, which is then new too.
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
        """Call it before any other collection."""
        # In one call, for the reason that live_tensors.py gives.
        self.new.update(map(id, itertools.chain.from_iterable(map(gc.get_objects, [0]))))
        gc.collect(0)

    def is_known_as_old(self, value: Any) -> bool:
        return id(value) in self._old

    def make_old(self, value: Any) -> None:
        """An old dictionary looks new once it is first asked for, or first holds a container."""
        self._old[id(value)] = value
