"""A compiled graph with all that is needed to run it again without the Python that traced it."""

import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ddpx.trace import Guard
from ddpx.xla import lazy
from ddpx.xla.step import cached_graph
from ddpx.xla.step.python_state import PythonState


@dataclass(frozen=True)
class Source:
    """Where to find a tensor at each replay."""

    key: Hashable
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None] | None = None


@dataclass(frozen=True)
class Output:
    """Stands for the graph's output number `index` in the step's result."""

    index: int


@dataclass(kw_only=True)
class Recording:
    graph: bytes
    inputs: list[Source]
    # The inputs that Python made during the trace, such as scalars.
    constants: list[torch.Tensor]
    # The first outputs are the new values of these.
    changed_in_place: list[Source]
    replaced: list[tuple[Source, Output | None]]
    result: list[Any]
    result_structure: pytree.TreeSpec
    python_state: PythonState
    guards: list[Guard]
    effects: list[Callable[[], None]]
    # Reasons why this trace, though it can be launched once, must not be replayed.
    obstacles: list[str] = field(default_factory=list)

    def changes(self) -> list[str]:
        """Why the present call may not be the one that was recorded. Empty if it is."""
        for name, read, expected in self.guards:
            try:
                if read() != expected:
                    return [f"{name} changed"]
            except (LookupError, TypeError, RuntimeError):
                return [f"{name} is gone"]
        return self.python_state.changes()

    def prepare(self) -> Callable[[], Any]:
        """Gather the inputs for a replay, and return the call that launches it."""
        get_inputs, get_targets = self._getters
        inputs = list(map(operator.call, get_inputs))
        if any(lazy.pending(inputs)):  # A view whose base has changed.
            lazy.launch_pending()
            lazy.wait_for_device()
        for effect in self.effects:
            effect()
        return functools.partial(self.launch, inputs, list(map(operator.call, get_targets)))

    @functools.cached_property
    def _getters(self) -> tuple[list[Callable[[], Any]], list[Callable[[], Any]]]:
        return [source.get for source in self.inputs], [source.get for source in self.changed_in_place]

    def launch(self, inputs: list[torch.Tensor], targets: list[torch.Tensor]) -> Any:
        outputs = [*targets, *cached_graph.run(self.graph, inputs, targets)] if self.graph else []
        for source, place in self.replaced:
            assert source.set is not None
            source.set(outputs[place.index] if place else None)
        leaves = [outputs[leaf.index] if isinstance(leaf, Output) else leaf for leaf in self.result]
        return pytree.tree_unflatten(leaves, self.result_structure)

    @functools.cached_property
    def constant_values(self) -> list[torch.Tensor]:
        return lazy.download(self.constants)

    def difference_from(self, earlier: "Recording") -> str | None:
        """How this trace differs from an earlier one that should be the same."""
        if self.graph != earlier.graph:
            return "its graph changed"
        for was, now in zip(earlier.inputs, self.inputs, strict=True):
            if was.key != now.key:
                return f"it reads {now.name} where it read {was.name}"
        for old, new in zip(earlier.constant_values, self.constant_values, strict=True):
            if not torch.equal(old.reshape(-1).view(torch.uint8), new.reshape(-1).view(torch.uint8)):
                values = f" from {old.item():.8g} to {new.item():.8g}" if old.numel() == 1 else ""
                return f"a Python value in its graph changed{values}"
        if self._writes() != earlier._writes():
            return "it stores its results elsewhere"
        if self.result_structure != earlier.result_structure or not all(
            map(_same, self.result, earlier.result)
        ):
            return "a Python value that it returns or logs changed"
        return None

    def _writes(self) -> Any:
        return [source.key for source in self.changed_in_place], [
            (s.key, place) for s, place in self.replaced
        ]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.equal(one, other)
    try:
        return one is other or (type(one) is type(other) and bool(one == other))
    except (ValueError, RuntimeError):
        return False
