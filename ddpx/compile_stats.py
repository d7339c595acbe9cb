"""What happened in the steps of one run: its compiles, its graph breaks, and where the time went."""

import collections
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ddpx.errors import DDPXError
from ddpx.log import log


@dataclass
class Checkpoints:
    """The checkpoints loaded or saved here, to name a good one if replay is found at fault."""

    count: int = 0
    # For each that is still there, oldest first, how many came before it.
    _numbers: dict[str, int] = field(default_factory=dict)

    def note(self, path: Any) -> None:
        self.forget(path)
        self._numbers[str(path)] = self.count
        self.count += 1

    def forget(self, path: Any) -> None:
        self._numbers.pop(str(path), None)

    def clear(self) -> None:
        self._numbers.clear()

    def last_of_first(self, count: int) -> str | None:
        return next((path for path, number in reversed(self._numbers.items()) if number < count), None)


checkpoints = Checkpoints()


@dataclass
class CompileStats:
    strict: bool = False
    # Only rank 0 warns of what all ranks do alike.
    is_rank_zero: bool = True
    graphs: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    graph_breaks: list[str] = field(default_factory=list)
    # For each step that has not been replayed yet, why.
    not_replayed: dict[str, str] = field(default_factory=dict)
    # For each step, the FLOPs of the graph that it traced last. None while nobody wants them counted.
    flops: dict[str, float] | None = None
    _said: set[str] = field(default_factory=set)

    @contextlib.contextmanager
    def timed(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - start

    def say_once(self, message: str, key: str | None = None) -> None:
        if (key or message) not in self._said:
            self._said.add(key or message)
            if self.is_rank_zero:
                log.warning(message)

    def note_graph(
        self, name: str, step: int, reason: str, is_expected: bool, compiles: int, seconds: float
    ) -> None:
        self.graphs.append(
            {
                "name": name,
                "step": step,
                "reason": reason,
                "expected": is_expected,
                "compiles": compiles,
                "seconds": seconds,
            }
        )
        self.seconds["compile"] += seconds
        if not is_expected:
            message = f"The {name} compiled again at step {step}: {reason}."
            if self.strict:
                raise DDPXError(f"{message} (strict=True)")
            # Ranks see different batches, so any rank may be the only one to know.
            if f"{name} {reason}" not in self._said:
                self._said.add(f"{name} {reason}")
                log.warning(message)

    def note_graph_break(self, message: str) -> None:
        if self.strict:
            raise DDPXError(f"{message} (strict=True)")
        if message not in self.graph_breaks:
            self.graph_breaks.append(message)
            self.say_once(message)
