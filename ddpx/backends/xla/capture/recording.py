"""A compiled graph with all that is needed to run it again without the Python that traced it."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.backends.xla.capture import cached_graph, effects
from ddpx.backends.xla.capture.constants import Constants
from ddpx.backends.xla.capture.launch import Launch
from ddpx.backends.xla.runtime import generator, lazy
from ddpx.backends.xla.runtime.reads import TraceWithReads
from ddpx.capture.arguments import Arguments, tensor_kind
from ddpx.capture.guards import Guards, Source, Unsupported, holds, same
from ddpx.capture.observer import torch_internals
from ddpx.capture.observer.dynamic_scalars import GuardFailure
from ddpx.capture.observer.memory import Memory
from ddpx.capture.observer.observation import Observation


class Changed(GuardFailure):
    def __init__(self, place: Source) -> None:
        super().__init__(f"{place.name} keeps changing")
        self.source = place


class Match(NamedTuple):
    """What the present call has in the places that a recording reads."""

    tensors: list[Tensor]
    numbers: list[Any]


def _pattern(keys: Any) -> list[int]:
    """Which are equal to which."""
    first: dict[Hashable, int] = {}
    return list(map(first.setdefault, keys, itertools.count()))


class Recording:
    def __init__(
        self,
        observation: Observation,
        step: TraceWithReads,
        launch: Launch,
        arguments: Arguments,
        result: Any,
    ) -> None:
        """Make it before the launch. It raises `Unsupported`."""
        memory = observation.memory
        assert memory is not None
        self._graph, self._arguments, self._on_replay = launch.graph, arguments, observation.effects
        builder = effects.Effects(observation, memory, launch, arguments)
        self._result, self._effects = builder.build(result), builder.program
        self._targets = list(map(builder.source_number, launch.targets))
        self._specialize_aliases(memory, launch)
        self._feeds, self._draws = [make for _, make in step.feeds], [count for _, count in step.seeds]
        self._bind_inputs(step, launch, builder.source_number, memory)
        if observation.unsupported is not None:
            raise Unsupported("returns what ddpx cannot follow")
        self._uploads = range(len(self._kept), len(self._kept) + len(builder.uploads))
        fed = {register: memory.scalars.values[register] for register in memory.scalars.fed}
        self._constants = Constants(lazy.read_uploads([*self._kept, *builder.uploads]), fed)
        self._scalars, self.draws_on_host = memory.scalars.program, memory.scalars.draws
        self._unsettled, self._held, self._guards = memory.guards, observation.held, Guards([])
        self._places = [source.source for source in memory.inputs]
        self._getters = [place.get for place in self._places]
        self._identities = _pattern(id(source.before) for source in memory.inputs)
        self._replaced, self._taken = builder.replaced, sorted(builder.taken)
        self._distinct = sorted(set(self._identities))
        self._kinds = [memory.inputs[i].kind for i in self._distinct]
        self._storages = _pattern(memory.inputs[i].before.storage for i in self._distinct)

    @staticmethod
    def _specialize_aliases(memory: Memory, launch: Launch) -> None:
        """How one view of a storage follows from a write to another is part of the graph."""
        for target in launch.targets:
            found = launch.snapshot.find(target)
            assert found is not None
            used = [each for each in launch.snapshot.by_storage[found.storage] if id(each) in memory.input_of]
            for each in used if len(used) > 1 else ():
                if (tensor := each.reference()) is not None:
                    memory.specialize(tensor)

    def _bind_inputs(
        self, step: TraceWithReads, launch: Launch, number_of: Callable[[Tensor], int], memory: Memory
    ) -> None:
        """Each input is a place in the list of sources, then of fed values, then of constants."""
        made = lazy.buffer_handles([tensor for tensor, _ in (*step.feeds, *step.seeds)])
        numbers = {id(source): number for number, source in enumerate(memory.inputs)}
        picks: list[tuple[int, int]] = []
        self._kept: list[Tensor] = []
        for buffer, handle in zip(launch.inputs, launch.handles, strict=True):
            sharing = launch.snapshot.by_handle.get(handle, [])
            used = [memory.input_of[id(each)] for each in sharing if id(each) in memory.input_of]
            if handle in made:
                picks.append((1, made.index(handle)))
            elif len({source.before.storage for source in used}) > 1:
                raise Unsupported("uses two tensors that share a buffer. Clone one")
            elif used and id(used[0]) in numbers:
                picks.append((0, numbers[id(used[0])]))
            elif alive := [tensor for each in sharing if (tensor := each.reference()) is not None]:
                picks.append((0, number_of(alive[0])))
            elif sharing:
                raise Unsupported("uses a tensor that ddpx cannot find again. Keep it in an attribute")
            else:
                picks.append((2, len(self._kept)))
                self._kept.append(buffer)
        for source in memory.inputs:  # A stale view is computed from its base, which is then the input.
            if source.before.handle is None and (view := source.before.reference()) is not None:
                memory.specialize(view)
        starts = 0, len(memory.inputs), len(memory.inputs) + len(made)
        self._inputs = [starts[part] + index for part, index in picks]

    def settle(self) -> None:
        """Call this once the step's patches are undone. Where one stood, expect what it stood in for."""
        guards = self._unsettled
        for index in itertools.compress(itertools.count(), self._held):
            if not holds(place := guards[index][0], guards[index][1]):
                guards[index] = place, place.get()
        self._guards = Guards([*guards, *torch_internals.guards()])

    @property
    def holds_what_was_replaced(self) -> bool:
        """After a miss. It would keep that container's tensors alive."""
        return self._guards.missed_a_container

    def match(self) -> Match:
        """Raises `GuardFailure` unless the step would do what it did. May draw from torch's generator."""
        if (place := self._guards.miss()) is not None:
            raise Changed(place)
        try:
            tensors = list(map(operator.call, self._getters))
            distinct = list(map(tensors.__getitem__, self._distinct))
            if list(map(tensor_kind, distinct)) != self._kinds:
                kinds = zip(self._distinct, map(tensor_kind, distinct), self._kinds, strict=True)
                raise Changed(self._places[next(i for i, now, then in kinds if now != then)])
            if (
                _pattern(map(id, tensors)) != self._identities
                or _pattern(map(lazy.storage_of, distinct)) != self._storages
            ):
                raise GuardFailure("which of its tensors are one keeps changing")
            return Match(tensors, self._scalars.run({}))
        except GuardFailure:
            raise
        except Exception as error:  # The step itself will meet this, or pass it by.
            raise GuardFailure(f"a value that it reads is gone ({error!r})") from None

    def prepare(self, match: Match, seed: int) -> Callable[[], Any]:
        """Return the call that replays. Raises `GuardFailure` if a number cannot be fed."""
        constants = self._constants
        linked = constants.linked(match.numbers)
        values = constants.values.copy()
        for index, value in zip(constants.links, linked, strict=True):
            values[index] = value
        fed = [
            *map(operator.call, self._feeds),
            *(generator.seed_after(seed, count) for count in self._draws),
        ]
        anew = [*(index for index in constants.links if index < len(self._kept)), *self._uploads]
        uploaded, kept = lazy.upload([*fed, *map(values.__getitem__, anew)]), self._kept.copy()
        kept += [None] * len(self._uploads)  # type: ignore[list-item]
        for index, tensor in zip(anew, uploaded[len(fed) :], strict=True):
            kept[index] = tensor
        inputs = list(map([*match.tensors, *uploaded[: len(fed)], *kept].__getitem__, self._inputs))
        if any(lazy.pending(inputs)):  # A view whose base has changed.
            lazy.launch_pending()
            lazy.wait_for_device()
        return functools.partial(self._replay, match, inputs, kept[len(self._kept) :])

    def _replay(self, match: Match, inputs: list[Tensor], uploads: list[Tensor]) -> Any:
        targets = list(map(match.tensors.__getitem__, self._targets))
        taken = {number: match.tensors[number] for number in self._taken}
        # The last step's gradients go first, or there would be two sets on the device.
        match.tensors.clear()
        for place in self._replaced:
            place.put(None)  # type: ignore[misc]
        outputs = cached_graph.run(self._graph, inputs, targets) if self._graph else []
        torch._C._increment_version(targets)
        for effect in self._on_replay:
            effect()
        lists = taken, outputs, uploads, match.numbers, self._arguments.values
        return self._effects.run(dict(enumerate(lists)))[self._result]

    def learn_from(self, earlier: "Recording") -> str | None:
        """How this trace differs from an earlier one that should be the same, if it does."""
        if self._graph != earlier._graph:
            return "its graph changed"
        if self._wiring() != earlier._wiring():
            return "it reads or writes other tensors"
        if not same(self._outcome(), earlier._outcome()):
            return "a Python value that it returns, stores or logs changed"
        return self._constants.learn(earlier._constants)

    def _wiring(self) -> Any:
        keys = [place.key for place in self._places]
        return keys, self._inputs, self._targets, self._draws, len(self._feeds), len(self._on_replay)

    def _outcome(self) -> Any:
        return tuple(self._effects.calls), tuple(self._effects.registers), self._result
