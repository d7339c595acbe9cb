"""Let any one rank stop the job at a step that all ranks share, at no cost while none wants to.

Ranks run ahead of one another. So on hearing of a request, each names the next boundary that it will
reach, and waits there until all have answered. The furthest boundary named is the one to stop at.
"""

import threading

from ddpx.membership.monitor import Message, Monitor
from ddpx.membership.waiting import POLL_SECONDS, Wait


class StopAgreement:
    def __init__(self, monitor: Monitor, world_size: int) -> None:
        self._monitor, self._ranks = monitor, tuple(range(world_size))
        self._changed = threading.Condition()
        self.has_stopped = False
        self._next_boundary = 0
        self._named: dict[int, int] = {}
        monitor.handlers["stop"] = self._on_request

    def should_stop(self, wants_to: bool, timeout: float) -> bool:
        """Every rank calls this at each boundary between steps."""
        with self._changed:
            boundary = self._next_boundary
            is_requester = wants_to and self._monitor.rank not in self._named
            if is_requester:
                self._named[self._monitor.rank] = boundary
            self._next_boundary += 1
            if not self._named:
                return False
        if is_requester:
            self._monitor.announce({"kind": "stop", "boundary": boundary})
        if len(self._named) < len(self._ranks):
            # Not a collective of the world's channel, so counted under a group of its own.
            Wait(self._monitor, "agreeing on a step to stop at", (*self._ranks, 0), timeout).until(
                self._all_have_answered
            )
        if boundary < max(self._named.values()):
            return False
        self._named, self.has_stopped = {}, True
        return True

    def _all_have_answered(self) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: len(self._named) == len(self._ranks), POLL_SECONDS)

    def _on_request(self, message: Message) -> None:
        with self._changed:
            self._named[message["rank"]] = message["boundary"]
            if self._monitor.rank not in self._named:
                self._named[self._monitor.rank] = self._next_boundary
                self._monitor.announce({"kind": "stop", "boundary": self._next_boundary})
            self._changed.notify_all()
