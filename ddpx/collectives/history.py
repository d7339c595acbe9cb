"""Predict a group's next collective from its earlier ones, since training repeats the same sequence."""

import bisect
import collections
import zlib

# Over a hundred steps of a large sharded model, so that a call made now and then is predicted too.
_MOST_CALLS = 2**14
_LETTERS = 2**15


class CallHistory:
    """The prediction depends on the calls alone, so ranks that have made the same calls predict the same."""

    def __init__(self) -> None:
        # Both have the newest call first. The text has a letter for each, so that `str.find` can search it.
        self._calls: collections.deque[str] = collections.deque(maxlen=_MOST_CALLS)
        self._text = ""
        # How many calls ago the expected one was made. 0 if there is no prediction.
        self._period = 0

    @property
    def expected(self) -> str | None:
        return self.earlier(self._period)

    def earlier(self, calls_ago: int) -> str | None:
        return self._calls[calls_ago - 1] if 0 < calls_ago <= len(self._calls) else None

    def add(self, call: str) -> None:
        was_expected = call == self.expected
        self._calls.appendleft(call)
        self._text = chr(zlib.crc32(call.encode()) % _LETTERS) + self._text[: _MOST_CALLS - 1]
        if not was_expected:
            self._period = self._distance_to_longest_match()

    def _distance_to_longest_match(self) -> int:
        """One call may occur often in a step, as equal buckets do. What led up to it tells which it is."""
        text = self._text
        longest = bisect.bisect(range(1, len(text)), False, key=lambda size: text.find(text[:size], 1) < 0)
        return text.find(text[:longest], 1) if longest else 0
