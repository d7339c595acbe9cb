"""What the earlier observed calls of a step have shown: which numbers change, and which guards fail."""

import contextlib
import itertools
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from ddpx.capture import cpython
from ddpx.capture.arguments import ARGUMENT
from ddpx.capture.guards import Guard, GuardFailure, Source, SourceChanged, same
from ddpx.capture.observer.dynamic_scalars import NUMBERS

INTERNAL = "the internal state of"
_MOST_DYNAMIC, _MOST_FAILED = 4096, 64


class History:
    def __init__(self) -> None:
        self._dynamic: dict[Hashable, Source] = {}
        self._last_read: list[Guard] = []
        # For each source whose guard has failed, the line that reads it, once a later call has shown that.
        self.failed: dict[Hashable, str] = {}

    def remember(self, guards: list[Guard]) -> None:
        self._last_read = [(each, value) for each, value in guards if type(value) in NUMBERS and each.put]

    def expect_changes(self, counters: Sequence[tuple[dict[str, Any], str]]) -> None:
        """Waiting for them to change would cost another round of observed calls."""
        for holder, name in counters:
            get, put = partial(holder.__getitem__, name), partial(holder.__setitem__, name)
            self._dynamic[id(holder), name] = Source((id(holder), name), f"`{name}`", get, put)

    def make_dynamic(self) -> dict[Hashable, Any]:
        """Put a unique copy in the place of each number that has changed. Return the copies, by key."""
        for source, value in self._last_read:
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                if not same(source.get(), value):
                    self._dynamic[source.key] = source
        excess = max(len(self._dynamic) - _MOST_DYNAMIC, 0)
        self._dynamic = dict(itertools.islice(self._dynamic.items(), excess, None))
        copies: dict[Hashable, Any] = {}
        for key, source in self._dynamic.items():
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                if type(value := source.get()) in NUMBERS and source.put:
                    source.put(copies.setdefault(key, cpython.unique_copy(value)))
        return copies

    def explain(self, failure: GuardFailure) -> str:
        if not isinstance(failure, SourceChanged):
            return str(failure)
        line, name = self.failed.setdefault(failure.source.key, ""), failure.source.name
        if len(self.failed) > _MOST_FAILED:
            del self.failed[next(iter(self.failed))]
        hint = "Keep it as it is, or pass it in as a tensor on the device"
        if name.startswith(INTERNAL):
            hint = "Do that in a hook outside the step"
        elif isinstance(key := failure.source.key, tuple) and key[0] == ARGUMENT:
            line, hint = "", "Pass tensors that are on the device, in dicts, lists, tuples or dataclasses"
        return f"{line or 'it'} reads {name}, which keeps changing. {hint}"
