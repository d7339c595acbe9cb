"""Keep the host only so far ahead of an accelerator.

A TPU lets 32 steps queue up. After a preemption notice they must all run before a checkpoint can be saved.
"""

import math
import time
from dataclasses import dataclass

SECONDS_AHEAD = 2.0


@dataclass
class Pace:
    """The host waits for the device once in so many launches. That idles it for the time of one launch."""

    _allowed: int = 1
    _launched: int = 0
    _idle_at: float = -math.inf

    def must_wait(self) -> bool:
        """Call before each launch, and after the wait call `caught_up`."""
        self._launched += 1
        return self._launched >= self._allowed

    def caught_up(self) -> None:
        before, self._idle_at = self._idle_at, time.monotonic()
        seconds_a_step = max(self._idle_at - before, 1e-9) / self._launched
        # No more than twice as many: a step or two may have been quick by chance.
        self._allowed = max(1, min(int(SECONDS_AHEAD / seconds_a_step), 2 * self._allowed))
        self._launched = 0
