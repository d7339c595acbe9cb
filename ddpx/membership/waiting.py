"""Wait for other ranks until one fails or the timeout passes, and then name the missing ones."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ddpx.errors import DDPXError
from ddpx.host import watchdog
from ddpx.membership.monitor import TICK_SECONDS, Monitor
from ddpx.membership.rendezvous import name_ranks

POLL_SECONDS = 0.05
# A rank may leave right after its part of a collective, while the others still finish theirs.
_DEPARTURE_GRACE_SECONDS = 0.5


@dataclass
class Wait:
    """One rank's wait in one collective."""

    monitor: Monitor
    description: str
    ranks: tuple[int, ...]
    timeout: float
    # Whether the ranks exchange a description of this call.
    has_header: bool = True
    # What to try if all ranks have arrived and no data moves.
    hint: str = ""

    def __post_init__(self) -> None:
        self.group = ",".join(map(str, self.ranks)) if len(self.ranks) < 9 else str(hash(self.ranks))
        self.number = self.monitor.enter(self.group, self.has_header)
        if (own := self.monitor.departures.get(self.monitor.rank)) is not None:
            raise self.error(f"the job has already failed: {own.reason}")

    def until(self, is_done: Callable[[], bool], has_deadline: bool = True) -> None:
        """Poll `is_done`, which blocks for about POLL_SECONDS and raises what gloo raises."""
        deadline = time.monotonic() + self.timeout
        watchdog.note_waiting()
        try:
            while not is_done():
                watchdog.note_waiting()
                if cause := self._departure(_DEPARTURE_GRACE_SECONDS):
                    raise self.fail(cause)
                if self.monitor.is_any_peer_compiling():
                    deadline = time.monotonic() + self.timeout
                if has_deadline and time.monotonic() > deadline:
                    raise self.fail(f"after {self.timeout:g} s, {self._latecomers()}")
        except DDPXError:
            raise
        except RuntimeError as error:
            raise self.explain(error) from None
        except KeyboardInterrupt:
            self.monitor.leave(f"rank {self.monitor.rank} was interrupted", is_failure=True)
            raise

    def explain(self, error: RuntimeError) -> DDPXError:
        """gloo and NCCL learn of a closed connection a moment before the monitor learns why."""
        patience = time.monotonic() + 5 * TICK_SECONDS
        while not (cause := self._departure(0)) and time.monotonic() < patience:
            time.sleep(0.01)
        return self.fail(cause or f"{self._latecomers()} ({error})")

    def error(self, cause: str) -> DDPXError:
        return DDPXError(f"{self.description} failed on rank {self.monitor.rank}: {cause}")

    def fail(self, cause: str) -> DDPXError:
        """The connections are in an unknown state now, so this rank is out of the job."""
        error = self.error(cause)
        self.monitor.leave(str(error), is_failure=True)
        return error

    def _has_entered(self, rank: int) -> bool:
        peer = self.monitor.peers.get(rank)
        return peer is not None and peer.entered.get(self.group, 0) >= self.number

    def _departure(self, at_least_seconds_ago: float) -> str | None:
        for rank, gone in list(self.monitor.departures.items()):
            if rank not in self.ranks or time.monotonic() - gone.at < at_least_seconds_ago:
                continue
            if gone.is_failure:
                return (self.monitor.first_failure() or gone).reason
            if not self._has_entered(rank):
                return f"{gone.reason} without calling it. Did it run out of batches, or skip a call?"
        return None

    def _latecomers(self) -> str:
        others = [rank for rank in self.ranks if rank != self.monitor.rank]
        if silent := [rank for rank in self.monitor.silent_ranks() if rank == 0 or rank in others]:
            return (
                f"there is no sign of life from {name_ranks(silent)}: stopped, frozen, or the link is down."
            )
        self.monitor.locate_peers()
        if absent := [rank for rank in others if not self._has_entered(rank)]:
            return (
                f"{name_ranks(absent)} had not called it. Every rank must call the same collectives in order."
            )
        return f"the connection to {name_ranks(others)} is not carrying data. {self.hint}".rstrip()
