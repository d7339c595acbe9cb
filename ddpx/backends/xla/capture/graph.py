"""A compiled XLA graph, and where a replay finds each of its inputs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpx.backends.xla.capture import cached_graph
from ddpx.backends.xla.capture.launch import Launch
from ddpx.backends.xla.runtime import generator, lazy
from ddpx.backends.xla.runtime.reads import XlaTrace
from ddpx.capture.capturer import Graph, Inputs
from ddpx.capture.constants import Constants
from ddpx.capture.guards import Unsupported
from ddpx.capture.recording import aliasing

# A parameter of the graph is a tensor that Python reads, a value that is uploaded anew, or a constant.
_TENSOR, _FED, _CONSTANT = range(3)


class _Bound(NamedTuple):
    parameters: list[Tensor]
    targets: list[Tensor]
    # New tensors that the step made from host values, and that need no graph.
    uploads: list[Tensor]


class XlaGraph(Graph):
    def __init__(self, launch: Launch, step: XlaTrace, inputs: Inputs, seed: Callable[[], int]) -> None:
        """`seed()` returns the random seed of the call that is being replayed."""
        if not launch.are_outputs_claimed():
            raise Unsupported(
                "leaves a tensor for code outside it, as for an optimizer. Move that code inside"
            )
        self._hash, self._seed = launch.graph, seed
        self._targets = list(map(inputs.position_of, launch.targets))
        self._feeds, self._draws = [make for _, make in step.feeds], [count for _, count in step.seeds]
        self._kept: list[Tensor] = []
        _specialize_aliases(launch, inputs)
        picks = self._pick_parameters(launch, step, inputs)
        for (
            snapshot
        ) in inputs.snapshots():  # A stale view is computed from its base, which is then the input.
            if snapshot.handle is None and (view := snapshot.reference()) is not None:
                inputs.specialize(view)
        snapshots = inputs.snapshots()
        starts = 0, len(snapshots), len(snapshots) + len(self._feeds) + len(self._draws)
        self._parameters = [starts[part] + index for part, index in picks]
        self._storages = aliasing({id(each): each.storage for each in snapshots}.values())
        self._uploads = range(len(self._kept), len(self._kept) + len(launch.uploads))
        self._constants = Constants(lazy.read_uploads([*self._kept, *launch.uploads]), inputs.fed_scalars())
        self.fingerprint = (
            self._hash,
            len(self._feeds),
            *map(tuple, (self._parameters, self._targets, self._draws)),
        )

    def _pick_parameters(self, launch: Launch, step: XlaTrace, inputs: Inputs) -> list[tuple[int, int]]:
        """For each parameter, which of the three lists it comes from, and its position there."""
        made = lazy.buffer_handles([tensor for tensor, _ in (*step.feeds, *step.seeds)])
        picks, read_by_python = [], len(inputs.snapshots())
        for buffer, handle in zip(launch.inputs, launch.handles, strict=True):
            sharing = launch.snapshot.by_handle.get(handle, [])
            read = {at: each for each in sharing if (at := inputs.position_if_read(each)) is not None}
            if handle in made:
                picks.append((_FED, made.index(handle)))
            elif len({each.storage for each in read.values()}) > 1:
                raise Unsupported("uses two tensors that share a buffer. Clone one")
            elif read and (first := next(iter(read))) < read_by_python:
                picks.append((_TENSOR, first))
            elif alive := [tensor for each in sharing if (tensor := each.reference()) is not None]:
                picks.append((_TENSOR, inputs.position_of(alive[0])))
            elif sharing:
                raise Unsupported("uses a tensor that ddpx cannot find again. Keep it in an attribute")
            else:
                picks.append((_CONSTANT, len(self._kept)))
                self._kept.append(buffer)
        return picks

    def accepts(self, tensors: list[Tensor]) -> bool:
        return aliasing(map(lazy.storage_of, tensors)) == self._storages

    def bind(self, tensors: list[Tensor], scalars: Sequence[Any]) -> _Bound:
        constants = self._constants
        values = constants.values.copy()
        for index, value in zip(constants.links, constants.linked(scalars), strict=True):
            values[index] = value
        fed = list(map(operator.call, self._feeds))
        fed += [generator.seed_after(self._seed(), count) for count in self._draws]
        anew = [*(index for index in constants.links if index < len(self._kept)), *self._uploads]
        uploaded = lazy.upload([*fed, *map(values.__getitem__, anew)])
        kept: list[Any] = [*self._kept, *self._uploads]
        for index, tensor in zip(anew, uploaded[len(fed) :], strict=True):
            kept[index] = tensor
        parameters = list(map([*tensors, *uploaded[: len(fed)], *kept].__getitem__, self._parameters))
        if any(lazy.pending(parameters)):  # A view whose base has changed.
            lazy.launch_pending()
            lazy.wait_for_device()
        return _Bound(parameters, list(map(tensors.__getitem__, self._targets)), kept[len(self._kept) :])

    def run(self, bound: _Bound) -> list[Tensor]:
        outputs = cached_graph.run(self._hash, bound.parameters, bound.targets) if self._hash else []
        torch._C._increment_version(bound.targets)
        return outputs + bound.uploads

    def learn_from(self, earlier: "XlaGraph") -> str | None:
        return self._constants.learn(earlier._constants)


def _specialize_aliases(launch: Launch, inputs: Inputs) -> None:
    """How one view of a storage follows from a write to another is part of the graph."""
    for target in launch.targets:
        found = launch.snapshot.find(target)
        assert found is not None
        aliases = launch.snapshot.by_storage[found.storage]
        read = [each for each in aliases if inputs.position_if_read(each) is not None]
        for each in read if len(read) > 1 else ():
            if (tensor := each.reference()) is not None:
                inputs.specialize(tensor)
