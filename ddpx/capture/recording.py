"""A captured graph, with the guards and the side effects that let it run without the step's Python."""

import itertools
import operator
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ddpx.capture.arguments import tensor_kind
from ddpx.capture.guards import GuardFailure, Guards, SourceChanged, Unsupported, holds, same
from ddpx.capture.observer import torch_internals
from ddpx.capture.observer.observation import Observation
from ddpx.capture.side_effects import SideEffects


class Match(NamedTuple):
    """What the present call has in the sources that a recording reads."""

    tensors: list[Tensor]
    scalars: list[Any]


class Replay(NamedTuple):
    """A call that has passed every guard, ready to launch."""

    # What `Graph.bind` returned.
    bound: Any
    # The inputs that the side effects need, by position.
    tensors: dict[int, Tensor]
    scalars: list[Any]


def aliasing(keys: Iterable[Hashable]) -> list[int]:
    """For each key, the position of the first that equals it."""
    first: dict[Hashable, int] = {}
    return list(map(first.setdefault, keys, itertools.count()))


class Recording:
    def __init__(self, observation: Observation, result: Any) -> None:
        """Make it before the launch, while the step's tensors are as it left them. Raises `Unsupported`."""
        memory = observation.memory
        assert memory is not None
        self._arguments, self._on_replay = observation.arguments, observation.effects
        effects = SideEffects(observation, memory)
        self._result, self._effects = effects.build(result), effects.program
        self._graph, self._owns = observation.capture.graph(memory), memory.capturer.owns
        if observation.unsupported is not None:
            raise Unsupported("returns what ddpx cannot follow")
        self._scalars, self.draws_on_host = memory.scalars.program, memory.scalars.draws
        self._unsettled, self._held, self._guards = memory.guards, observation.held, Guards([])
        self._sources = [each.source for each in memory.inputs]
        self._getters = [source.get for source in self._sources]
        self._identities = aliasing(map(id, memory.snapshots()))
        self._replaced, self._needed = effects.replaced_gradients, sorted(effects.needed_inputs)
        self._distinct = sorted(set(self._identities))
        self._kinds = [memory.inputs[i].kind for i in self._distinct]

    def settle(self) -> None:
        """Call this once the step's patches are undone. A guard on a patch then expects the original."""
        guards = self._unsettled
        for index in itertools.compress(itertools.count(), self._held):
            if not holds(source := guards[index][0], guards[index][1]):
                guards[index] = source, source.get()
        self._guards = Guards([*guards, *torch_internals.guards()])

    @property
    def holds_a_replaced_container(self) -> bool:
        """Whether a guard has just failed on a container, whose tensors this recording would keep alive."""
        return self._guards.failed_on_a_container

    def match(self) -> Match:
        """Raises `GuardFailure` unless the step would do what it did. May draw from torch's generator."""
        if (source := self._guards.find_changed()) is not None:
            raise SourceChanged(source)
        try:
            tensors = list(map(operator.call, self._getters))
            distinct = list(map(tensors.__getitem__, self._distinct))
            if not self._graph.recognizes(distinct):
                self._check_kinds(distinct)
            if aliasing(map(id, tensors)) != self._identities:
                raise GuardFailure(
                    "which of its tensors are one object keeps changing. If it sets an argument's "
                    "attribute, such as `requires_grad`, do that to a detached copy"
                )
            if not self._graph.accepts(distinct):
                raise GuardFailure("which of its tensors share memory keeps changing")
            return Match(tensors, self._scalars.run({}))
        except GuardFailure:
            raise
        except Exception as error:  # The step itself will meet this, or pass it by.
            raise GuardFailure(f"a value that it reads is gone ({error!r})") from None

    def _check_kinds(self, distinct: list[Tensor]) -> None:
        if list(map(tensor_kind, distinct)) != self._kinds or not all(map(self._owns, distinct)):
            for position, tensor, kind in zip(self._distinct, distinct, self._kinds, strict=True):
                if tensor_kind(tensor) != kind or not self._owns(tensor):
                    raise SourceChanged(self._sources[position])

    def prepare(self, match: Match) -> Replay:
        """Raises `GuardFailure` if the graph cannot take a dynamic scalar's value."""
        needed = {position: match.tensors[position] for position in self._needed}
        return Replay(self._graph.bind(match.tensors, match.scalars), needed, match.scalars)

    def replay(self, replay: Replay) -> Any:
        # The last step's gradients go first, or there would be two sets on the device.
        for source in self._replaced:
            source.put(None)  # type: ignore[misc]
        outputs = self._graph.run(replay.bound)
        for effect in self._on_replay:
            effect()
        lists = replay.tensors, outputs, replay.scalars, self._arguments.values
        return self._effects.run(dict(enumerate(lists)))[self._result]

    def learn_from(self, earlier: "Recording") -> str | None:
        """Say how it differs from an earlier recording that should be the same, if it does."""
        if self._graph.fingerprint != earlier._graph.fingerprint:
            return "its graph changed"
        if self._sources != earlier._sources or len(self._on_replay) != len(earlier._on_replay):
            return "it reads or writes other tensors"
        if not same(self._outcome(), earlier._outcome()):
            return "a Python value that it returns, stores or logs changed"
        return self._graph.learn_from(earlier._graph)

    def _outcome(self) -> Any:
        return tuple(self._effects.calls), tuple(self._effects.registers), self._result
