"""Under full sharding, a rank with no batch to evaluate runs a dummy step to join the others' gathers.

Before each batch, the ranks say which loader they have one from. If some have none, the first rank that has
one announces each gather that it makes. So loaders may be of any length, and batches may use any layers.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ddpx import trace
from ddpx.backend import Call, Step
from ddpx.collectives.group import Group, watching
from ddpx.compile_stats import CompileStats
from ddpx.errors import DDPXError
from ddpx.lightning.internals import Loops
from ddpx.parallel.model import ParallelModel

__replay_scope__ = "trusted"


class DummySteps:
    """A rank's position is the number of its loader, or half more once it has run out of that one."""

    def __init__(self, loops: Loops, model: ParallelModel, stats: CompileStats) -> None:
        self._model, self._group = model, model.group
        step = Step(name="step of a rank with no batch", stats=stats, roots={})
        self._run = model.group.backend.runner(step)
        loops.enter_for_each_batch(self._batch)
        loops.before_evaluation_loader_end(self._end_loader)
        self._loader = 0
        # Whether some rank lacks the present batch.
        self.has_idle_ranks = False
        # While this rank announces its gathers: its group with the idle ranks, and what it has yet to send.
        self._listeners: Group | None = None
        self._unsent: list[Any] = []
        # Each sequence of gathers is a graph of its own.
        self._graphs: dict[str, int] = {}

    @contextlib.contextmanager
    def _batch(self, loader: int) -> Iterator[None]:
        self._loader = loader
        positions = self._meet(loader)
        self.has_idle_ranks = max(positions) > loader
        with contextlib.ExitStack() as stack:
            if self.has_idle_ranks:
                stack.enter_context(watching(self._refuse))
            if self.has_idle_ranks and positions.index(loader) == self._group.index:
                self._listeners = self._announcement_group(positions)
                assert self._model.fsdp is not None
                stack.enter_context(self._model.fsdp.announcing_gathers(self._announce))
            try:
                yield
            except StopIteration:  # From a step that takes `dataloader_iter`.
                self._end_batch()
                raise
            self._end_batch()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around a step. A graph's gathers run when it is launched, so they are announced only then."""
        if self._listeners is not None:
            trace.prevent_replay("has a batch that other ranks lack. Give all ranks as many")
            trace.before_graph_break(self._send_announcements)
        yield
        self._send_announcements()

    def _end_loader(self) -> None:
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
        """Reversed ranks give it a channel of its own, since its calls overtake those in graphs."""
        first = min(positions)
        members = [i for i, each in enumerate(positions) if each > first or i == positions.index(first)]
        return self._group.subgroup([members[::-1]])

    def _refuse(self, shape: Any) -> None:
        raise DDPXError(
            f"Rank {self._group.rank} calls a collective in a batch that some ranks do not have. "
            "Give all ranks as many batches, or call it at the epoch's end."
        )

    # The rank that announces

    def _announce(self, description: Any) -> None:
        self._unsent.append(description)
        if not trace.is_lazy():
            self._send_announcements()

    def _send_announcements(self) -> None:
        if self._unsent:
            unsent, self._unsent = self._unsent, []
            self._send((unsent, trace.is_lazy()))

    def _end_batch(self) -> None:
        if self._listeners is not None:
            self._send(None)
        self._listeners, self.has_idle_ranks = None, False

    def _send(self, message: Any) -> None:
        assert self._listeners is not None
        with watching(None):
            self._listeners.broadcast_object(message, self._listeners.index)

    # The idle ranks

    def _serve(self, listeners: Group, announcer: int) -> None:
        source = listeners.ranks.index(self._group.ranks[announcer])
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
        assert self._model.fsdp is not None
        for description in gathers:
            self._model.fsdp.join_gather(description)
