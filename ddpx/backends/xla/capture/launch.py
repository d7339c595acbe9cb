"""Launch a traced step from the cache of executables, as a replay does, so that both run the same one."""

from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ddpx.backends.xla.capture import cached_graph
from ddpx.backends.xla.capture.input_snapshot import InputSnapshot, TensorSnapshot, gradients_of, handles_of
from ddpx.backends.xla.runtime import lazy
from ddpx.capture.guards import Unsupported

_MOST_ROUNDS = 4


@dataclass(slots=True)
class _Now:
    """A live tensor at the end of the trace."""

    tensor: Tensor
    value: Tensor
    number: int
    handle: int | None
    found: TensorSnapshot | None


def _is_whole(each: _Now) -> bool:
    tensor = each.tensor
    has_a_buffer = each.found is not None and each.found.handle is not None
    return has_a_buffer and tensor._base is None and tensor.nbytes == tensor.untyped_storage().nbytes()


@dataclass
class Launch:
    """The graph's outputs are the values of `targets`, then of `results`, then of `views`."""

    snapshot: InputSnapshot
    # One old tensor for each storage that the step wrote to.
    targets: list[Tensor] = field(default_factory=list)
    # New tensors, each with its aliases.
    results: list[list[Tensor]] = field(default_factory=list)
    # Views of old tensors that the step left as they were.
    views: list[Tensor] = field(default_factory=list)
    # Old tensors whose `.data` the step replaced.
    rebound: list[Tensor] = field(default_factory=list)
    # New tensors that came straight from the host. A replay uploads them, and returns them after `views`.
    uploads: list[Tensor] = field(default_factory=list)
    graph: bytes = b""
    inputs: list[Tensor] = field(default_factory=list)
    handles: list[int] = field(default_factory=list)
    _gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    _with_stale_views: list[Tensor] = field(default_factory=list)
    _donated: list[Tensor] = field(default_factory=list)
    # Among `results` and `views`: each tensor's position by its id, and those that `output_of` has met.
    _positions: dict[int, int] = field(default_factory=dict)
    _claimed: set[int] = field(default_factory=set)

    def compile(self, tensors: list[Tensor]) -> None:
        """Raises `Unsupported` before it changes anything."""
        self._gradients = gradients_of(tensors)
        tensors = list({id(each): each for each in (*tensors, *(g for _, g in self._gradients))}.values())
        values = list(map(lazy.value_of, tensors))
        storages: dict[int, list[_Now]] = {}
        for tensor, value, handle in zip(tensors, values, handles_of(values), strict=True):
            found, storage = self.snapshot.find(tensor), lazy.storage_of(tensor)
            if found is not None and found.storage != storage:
                self.rebound.append(tensor)
                found = None
            storages.setdefault(storage, []).append(
                _Now(tensor, value, lazy.creation_order(value), handle, found)
            )
        written: list[_Now] = []
        results: list[list[_Now]] = []
        views: list[_Now] = []
        are_gradients = {id(gradient) for _, gradient in self._gradients}
        for members in storages.values():
            if any(each.found for each in members):
                self._sort_old(members, written, views)
            else:
                results += self._sort_new(members, are_gradients)
        results.sort(key=lambda aliases: aliases[0].number)
        views.sort(key=lambda each: each.number)
        self.results = [[each.tensor for each in aliases] for aliases in results]
        self.views = [each.tensor for each in views]
        outputs = [*self.results, *([view] for view in self.views)]
        self._positions = {id(each): i for i, aliases in enumerate(outputs) for each in aliases}
        with lazy.bare_results():
            self._compile(written, [*(aliases[0] for aliases in results), *views])

    def _sort_old(self, members: list[_Now], written: list[_Now], views: list[_Now]) -> None:
        old = [(each, each.found) for each in members if each.found is not None]
        is_written = lazy.writes_to(old[0][0].tensor) != old[0][1].writes
        if not is_written and len(members) == 1 and old[0][0].handle == old[0][1].handle is not None:
            return
        if any(each.tensor.shape != found.shape for each, found in old):
            raise Unsupported("changes a tensor's shape in place. Make a new tensor")
        wholes = sorted(filter(_is_whole, members), key=lambda each: not lazy.is_base(each.tensor))
        # torch_xla's own in-place calls count no write.
        if is_written or any(each.found and each.handle != each.found.handle for each in wholes):
            if not wholes:
                raise Unsupported(
                    "writes to a slice of a tensor that ddpx cannot reach. Clone the slice first"
                )
            written.append(wholes[0])
            return
        for each in (each for each in members if each.handle is None):
            is_stale = each.found is not None and each.found.handle is None
            if is_stale and wholes:
                self._with_stale_views.append(wholes[0].tensor)
            elif lazy.pending([each.value])[0]:
                views.append(each)

    def _sort_new(self, members: list[_Now], are_gradients: set[int]) -> list[list[_Now]]:
        # One that shares an old buffer would lose it when that is donated.
        if all(each.handle is not None and each.handle not in self.snapshot.by_handle for each in members):
            return []
        by_value: dict[int, list[_Now]] = {}
        for each in members:
            by_value.setdefault(each.number, []).append(each)
            if each.tensor.requires_grad and self.snapshot.find(each.tensor) is None:
                raise Unsupported(
                    "leaves a new tensor that requires gradients. Make it before the first step"
                )
        # Gradients that share a storage, as after `cat`, do not overlap.
        if len(by_value) > 1 and not all(
            are_gradients & {id(e.tensor) for e in one} for one in by_value.values()
        ):
            raise Unsupported("leaves several views of one new tensor. Clone them")
        return list(by_value.values())

    def _compile(self, written: list[_Now], others: list[_Now]) -> None:
        """The written tensors go in the order of the graph's inputs.

        XLA gives the nth donated buffer of a size to the nth output of that size. If that is another
        tensor's buffer, the update cannot be in place, and costs a copy. The order of the inputs follows
        from that of the outputs, hence the rounds. From the last layer first, two or three suffice.
        """
        # `copy_` leaves a tensor the rank that the last launch gave it. Those stay in their order, or the
        # next trace would start from another one, and be a new graph.
        ranked = [(each.value.clone(), each, each.found) for each in sorted(written, key=lambda e: e.number)]
        older = [row for row in ranked if row[2] and row[1].number == row[2].value]
        newer = [row for row in reversed(ranked) if row[2] and row[1].number != row[2].value]
        rest = [each.value.clone() for each in others]
        for _ in range(_MOST_ROUNDS):
            order = [*newer, *older]
            if not (outputs := [*(row[0] for row in order), *rest]):
                return
            self.inputs = lazy.graph_inputs(outputs)
            self.handles = lazy.buffer_handles(self.inputs)
            position: dict[int | None, int] = {handle: i for i, handle in enumerate(self.handles)}
            newer.sort(key=lambda row: position.get(row[2] and row[2].handle, len(position)))  # type: ignore[arg-type]
            if all(one is other for one, other in zip(order, newer, strict=False)):
                break
        self.targets = [row[1].tensor for row in order]
        for _, _, found in order:
            assert found is not None
            sharing = self.snapshot.by_handle[found.handle]
            if found.handle in position and all(each.storage == found.storage for each in sharing):
                self._donated.append(self.inputs[position[found.handle]])
        self.graph = cached_graph.compile(outputs, self._donated)

    def output_of(self, tensor: Tensor, argument_ids: Container[int]) -> int | Tensor:
        """A new tensor's position among the outputs, or the old tensor of which it is an alias."""
        if (position := self._positions.get(id(tensor))) is not None:
            self._claimed.add(position)
            if position < len(self.results):
                return position
        sharing = [each.reference() for each in self.snapshot.by_storage.get(lazy.storage_of(tensor), ())]
        for old in sharing:
            if old is not None and lazy.creation_order(old) == lazy.creation_order(tensor):
                return old
        if not sharing:
            self.uploads.append(tensor)
            return len(self.results) + len(self.views) + len(self.uploads) - 1
        if position is not None and any(id(old) in argument_ids for old in sharing):
            return position
        raise Unsupported("leaves a view of a tensor that was there before. Clone the view")

    def are_outputs_claimed(self) -> bool:
        return len(self._claimed) == len(self.results) + len(self.views)

    def run(self) -> None:
        self.snapshot.buffers.clear()
        lazy.discard_what_is_launched_otherwise()
        outputs = cached_graph.run(self.graph, self.inputs, self.targets, self._donated) if self.graph else []
        rebound = set(map(id, self.rebound))
        for aliases, output in zip(self.results, outputs, strict=False):
            for tensor, value in zip(aliases, [output, *(output.detach() for _ in aliases[1:])], strict=True):
                if id(tensor) in rebound:
                    tensor.data = value
                else:  # Not `assign`: the tensor may be a view of one that is gone.
                    torch._C._swap_tensor_impl(tensor, value)  # type: ignore[attr-defined]
        for view, output in zip(self.views, outputs[len(self.results) :], strict=True):
            torch._functionalize_replace(view, lazy.value_of(output))
        for owner, gradient in self._gradients:
            owner.grad = gradient
        for whole in self._with_stale_views:
            lazy.assign(whole, lazy.value_of(whole))
