"""Under full sharding, a rank that has no batch to evaluate still gives its parts to the others' gathers.

Before each batch, the ranks say which loader they have one from. If some have none, the first rank that has
one tells them of each gather that it makes. So loaders may be of any length, and batches may use any layers.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ddpx import trace
from ddpx.backend import Call
from ddpx.collectives.group import Group, watching
from ddpx.errors import DDPXError
from ddpx.parallel.sharding import ShardingStrategy

__replay_scope__ = "trusted"


class DummySteps:
    """A rank's position is the number of its loader, or half more once it has run out of that one."""

    def __init__(self, sharding: ShardingStrategy, group: Group, run: Callable[[Call], Any]) -> None:
        self._sharding, self._group, self._run = sharding, group, run
        self._loader = 0
        # Whether some rank lacks the present batch.
        self.has_idle_ranks = False
        # While this rank is the one that tells them: it and they, and what they have yet to hear.
        self._listeners: Group | None = None
        self._untold: list[Any] = []
        # Each sequence of gathers is a graph of its own.
        self._graphs: dict[str, int] = {}

    @contextlib.contextmanager
    def batch(self, loader: int) -> Iterator[None]:
        self._loader = loader
        positions = self._meet(loader)
        self.has_idle_ranks = max(positions) > loader
        with contextlib.ExitStack() as stack:
            if self.has_idle_ranks:
                stack.enter_context(watching(self._refuse))
            if self.has_idle_ranks and positions.index(loader) == self._group.index:
                self._listeners = self._announcement_group(positions)
                stack.enter_context(self._sharding.announcing_gathers(self._announce))
            try:
                yield
            except StopIteration:  # From a step that takes `dataloader_iter`.
                self._end_batch()
                raise
            self._end_batch()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Within the step. A graph's gathers run when it is launched, so the others hear of them then."""
        if self._listeners is not None:
            trace.prevent_replay("has a batch that other ranks lack. Give all ranks as many")
            trace.before_graph_break(self._tell)
        yield
        self._tell()

    def end_loader(self) -> None:
        self._meet(self._loader + 0.5)

    def end_evaluation(self) -> None:
        self._meet(math.inf)
        self._loader = 0

    def _meet(self, position: float) -> list[float]:
        """Serve the other ranks until none is behind this one, and return the positions of all."""
        while True:
            with watching(None):
                positions = self._group.gather_objects(position, "saying which loader has a batch left")
            if (first := min(positions)) == position:
                return positions
            if isinstance(first, int):
                self._serve(self._announcement_group(positions), positions.index(first))

    def _announcement_group(self, positions: list[float]) -> Group:
        """In falling order, which gives it a channel of its own: its calls overtake those in graphs."""
        first = min(positions)
        members = [i for i, each in enumerate(positions) if each > first or i == positions.index(first)]
        return self._group.subgroup([members[::-1]])

    def _refuse(self, shape: Any) -> None:
        raise DDPXError(
            f"Rank {self._group.rank} calls a collective in a batch that some ranks do not have. "
            "Give all ranks as many batches, or call it at the epoch's end."
        )

    # The rank that tells

    def _announce(self, description: Any) -> None:
        self._untold.append(description)
        if trace.current() is None:
            self._tell()

    def _tell(self) -> None:
        if self._untold:
            untold, self._untold = self._untold, []
            self._send((untold, trace.current() is not None))

    def _end_batch(self) -> None:
        if self._listeners is not None:
            self._send(None)
        self._listeners, self.has_idle_ranks = None, False

    def _send(self, message: Any) -> None:
        assert self._listeners is not None
        with watching(None):
            self._listeners.broadcast_object(message, self._listeners.index)

    # The ranks that listen

    def _serve(self, listeners: Group, teller: int) -> None:
        source = listeners.ranks.index(self._group.ranks[teller])
        with watching(None):
            while (message := listeners.broadcast_object(None, source)) is not None:
                gathers, is_one_graph = message
                join = functools.partial(self._join, gathers)
                if is_one_graph:
                    number = self._graphs.setdefault(repr(gathers), len(self._graphs) + 1)
                    self._run(Call(function=join, arguments={}, number=0, phase=f"sequence {number}"))
                else:
                    join({})
                    self._group.backend.submit()

    def _join(self, gathers: list[Any], given: Mapping[str, Any]) -> None:
        for description in gathers:
            self._sharding.join_gather(description)
