"""Hugging Face's streams, when a run resumes."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ddpx.patches import Changes, Span, patch

_HOME = "datasets.iterable_dataset"


@patch(
    "A `datasets` stream starts from a loaded state once",
    Span.RUN,
    "It would start every later epoch there too, and forget that state until its first example",
)
def states_serve_once(changes: Changes) -> None:
    if _HOME not in sys.modules:
        return

    def loading(stock: Callable[..., None]) -> Callable[..., None]:
        def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
            stock(self, state_dict)
            self._state_dict = copy.deepcopy(state_dict)

        return load_state_dict

    def iterating(stock: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        def starting_at(self: Any, state: Any) -> Iterator[Any]:
            self._starting_state_dict, examples = state, stock(self)
            first = list(itertools.islice(examples, 1))
            self._starting_state_dict = None
            yield from first
            yield from examples

        def iterate(self: Any) -> Iterator[Any]:
            state, self._starting_state_dict = self._starting_state_dict, None
            return starting_at(self, state) if state else stock(self)

        return iterate

    changes.wrap(sys.modules[_HOME].IterableDataset, "load_state_dict", loading)
    changes.wrap(sys.modules[_HOME].IterableDataset, "__iter__", iterating)


def is_stream(dataset: Any) -> bool:
    return _HOME in sys.modules and isinstance(dataset, sys.modules[_HOME].IterableDataset)


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether this is a stream whose state leaves out the examples that wait to be shuffled."""
    waiting = [stream._ex_iterable] if is_stream(stream) else []
    while waiting:
        if isinstance(stage := waiting.pop(), sys.modules[_HOME].BufferShuffledExamplesIterable):
            return True
        waiting += (
            [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
        )
    return False
