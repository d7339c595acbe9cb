"""A side channel on which ranks say that they are alive, where they are, and why they left.

gloo can only report that some connection closed or timed out. With this, a waiting rank can name the
rank at fault, stop at once when a peer is gone, and keep waiting while a peer compiles. Every rank
holds one connection to rank 0, which passes news on. Messages are lines of JSON.

Only rank 0 knows where each rank is. It answers a report with a summary of fixed size, and sends the whole
table only to a rank that has given up waiting, so its work grows no faster than the job.
"""

import asyncio
import collections
import contextlib
import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

TICK_SECONDS = 0.2
# A larger job reports less often, so that rank 0 hears no more than this.
_REPORTS_A_SECOND = 320
_REPORTS_MISSED_WHEN_SILENT = 3
_LEAST_SILENCE_SECONDS = 1.0
_MOST_NAMED = 16
# News waits this long for other news, so that a rank gets one write when all ranks speak at once.
_GATHER_SECONDS = 0.005
Message = dict[str, Any]


@dataclass
class Peer:
    """A rank's latest report."""

    entered: dict[str, int] = field(default_factory=dict)
    compiling: bool = False
    last_header: dict[str, int] = field(default_factory=dict)
    heard_at: float = field(default_factory=time.monotonic)


@dataclass
class Departure:
    reason: str
    is_failure: bool
    at: float = field(default_factory=time.monotonic)


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _past_a_header(states: list[tuple[int, Peer]]) -> list[Any] | None:
    """A group, the number of a call for which some rank sent a header, and a rank that went on without."""
    headers = collections.defaultdict(set)
    for _, state in states:
        for group, number in state.last_header.items():
            headers[group].add(number)
    for rank, state in states:
        for group, last in state.last_header.items():
            if (entered := state.entered.get(group, 0)) > last:
                for number in (each for each in headers[group] if last < each <= entered):
                    return [group, number, rank]
    return None


class Monitor:
    def __init__(self, rank: int, links: dict[int, socket.socket], is_compiling: Callable[[], bool]) -> None:
        self.rank = rank
        self.peers = {peer: Peer() for peer in links}
        # In order of arrival, so that the first failure is the cause of the rest.
        self.departures: dict[int, Departure] = {}
        # How many collectives this rank has entered in each group.
        self.entered: dict[str, int] = {}
        # The number of the latest for which it sent a header.
        self._last_header: dict[str, int] = {}
        self.handlers: dict[str, Callable[[Message], None]] = {"left": self._on_left}
        self.on_tick: Callable[[], None] = lambda: None
        self._is_compiling = is_compiling
        self._links = links
        self._interval = max(TICK_SECONDS, len(links) / _REPORTS_A_SECOND)
        self._summary: Message = {"kind": "summary", "compiling": False, "silent": []}
        self._table = b""
        self._has_table = threading.Event()
        self._news: list[bytes] = []
        self._has_relayed_failure = False
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        if links:
            started = threading.Event()
            serve = lambda: asyncio.run(self._serve(started))  # noqa: E731
            threading.Thread(target=serve, name="ddpx-monitor", daemon=True).start()
            started.wait()
            os.register_at_fork(after_in_child=self._release_links)

    def announce(self, message: Message) -> None:
        """Hand `message` to the handler of its "kind" on every other rank."""
        if self._loop is not None:
            sent = threading.Event()
            self._loop.call_soon_threadsafe(self._news.append, encode(message | {"rank": self.rank}))
            self._loop.call_soon_threadsafe(self._send_news)
            self._loop.call_soon_threadsafe(sent.set)
            if threading.current_thread().name != "ddpx-monitor":
                sent.wait(1)

    def enter(self, group: str, has_header: bool) -> int:
        """Count a collective of this rank's, and return its number."""
        number = self.entered.get(group, 0) + 1
        if has_header:  # First, since another thread copies `entered` first.
            self._last_header[group] = number
        self.entered[group] = number
        return number

    def rank_past(self, group: str, number: int) -> int | None:
        """A rank that made this call with no header, though another rank sent one."""
        found = self._summary.get("past")
        return found[2] if found and found[:2] == [group, number] else None

    def silent_ranks(self) -> list[int]:
        """The first few from which nothing has been heard for a while. News of the others comes through 0."""
        if self.rank != 0 and self._is_silent(self.peers[0]):
            return [0]
        return [rank for rank in self._summary["silent"] if rank != self.rank]

    def is_any_peer_compiling(self) -> bool:
        return self._summary["compiling"] and (self.rank == 0 or not self._is_silent(self.peers[0]))

    def locate_peers(self) -> None:
        """Bring every rank's entry in `peers` up to date, if rank 0 still answers."""
        if self.rank != 0 and self._loop is not None and 0 not in self.departures:
            self._has_table.clear()
            self._loop.call_soon_threadsafe(self._send, 0, encode({"kind": "where"}))
            self._has_table.wait(self._silence_seconds)

    def leave(self, reason: str, is_failure: bool) -> None:
        if self.rank not in self.departures:
            self.departures[self.rank] = Departure(reason, is_failure)
            self.announce(
                {"kind": "left", "reason": reason, "failure": is_failure, "entered": dict(self.entered)}
            )

    def first_failure(self) -> Departure | None:
        return next((gone for gone in list(self.departures.values()) if gone.is_failure), None)

    def _release_links(self) -> None:
        """A forked loader worker must not hold the links open after its rank has died."""
        self._loop = None
        with open(os.devnull) as nothing:
            for link in self._links.values():
                if link.fileno() >= 0:
                    os.dup2(nothing.fileno(), link.fileno())

    async def _serve(self, started: threading.Event) -> None:
        self._loop = asyncio.get_running_loop()
        listeners = []
        for peer, link in self._links.items():
            reader, self._writers[peer] = await asyncio.open_connection(sock=link, limit=2**26)
            listeners.append(asyncio.create_task(self._listen(peer, reader)))
        started.set()
        reported_at, was_compiling = -math.inf, False
        while True:
            is_compiling = self._is_compiling()
            if self.rank == 0:
                self._sum_up(is_compiling)
            elif is_compiling != was_compiling or time.monotonic() - reported_at >= self._interval:
                reported_at, was_compiling = time.monotonic(), is_compiling
                own = self._own_state()
                report = {"entered": own.entered, "last_header": own.last_header, "compiling": is_compiling}
                self._send(0, encode({"kind": "report", **report}))
            self.on_tick()
            await asyncio.sleep(TICK_SECONDS)

    def _own_state(self) -> Peer:
        return Peer(dict(self.entered), last_header=dict(self._last_header))

    @property
    def _silence_seconds(self) -> float:
        return max(_LEAST_SILENCE_SECONDS, _REPORTS_MISSED_WHEN_SILENT * self._interval)

    def _is_silent(self, peer: Peer) -> bool:
        return time.monotonic() - peer.heard_at > self._silence_seconds

    def _sum_up(self, is_compiling: bool) -> None:
        since = time.monotonic() - self._silence_seconds
        present = [(rank, peer) for rank, peer in self.peers.items() if rank not in self.departures]
        self._summary = {
            "kind": "summary",
            "compiling": is_compiling or any(peer.compiling and peer.heard_at > since for _, peer in present),
            "silent": [rank for rank, peer in present if peer.heard_at <= since][:_MOST_NAMED],
            "past": _past_a_header([(0, self._own_state()), *present]),
            "interval": self._interval,
        }
        self._table = b""

    async def _listen(self, peer: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._receive(peer, json.loads(line))
        self._writers.pop(peer).close()
        if peer not in self.departures:
            reason = f"rank {peer} died (it was killed, or it crashed)"
            self._receive(peer, {"kind": "left", "rank": peer, "reason": reason, "failure": True})

    def _receive(self, peer: int, message: Message) -> None:
        kind = message["kind"]
        if kind == "report":
            self.peers[peer] = Peer(message["entered"], message["compiling"], message.get("last_header", {}))
            self._send(peer, encode(self._summary))
        elif kind == "summary":
            self._summary, self._interval = message, message.get("interval", self._interval)
            self.peers[0].heard_at = time.monotonic()
        elif kind == "where":
            if not self._table:
                rows = [(0, dict(self.entered)), *((rank, each.entered) for rank, each in self.peers.items())]
                self._table = encode({"kind": "table", "rows": rows})
            self._send(peer, self._table)
        elif kind == "table":
            self.peers.update((rank, Peer(entered)) for rank, entered in message["rows"])
            self._has_table.set()
        elif message["rank"] != self.rank:
            if self.rank == 0:
                self._relay(message)
            if handler := self.handlers.get(kind):
                handler(message)

    def _relay(self, message: Message) -> None:
        assert self._loop is not None
        if message.get("failure"):
            if self._has_relayed_failure:  # Only the first is ever quoted, and each may hold a traceback.
                message = message | {"reason": f"rank {message['rank']} failed"}
            self._has_relayed_failure = True
        if not self._news:
            self._loop.call_later(_GATHER_SECONDS, self._send_news)
        self._news.append(encode(message))

    def _on_left(self, message: Message) -> None:
        if "entered" in message:
            self.peers[message["rank"]] = Peer(message["entered"])
        self.departures.setdefault(message["rank"], Departure(message["reason"], message["failure"]))

    def _send(self, peer: int, lines: bytes) -> None:
        if peer in self._writers and not self._writers[peer].is_closing():
            self._writers[peer].write(lines)

    def _send_news(self) -> None:
        lines = b"".join(self._news)
        self._news.clear()
        for peer in list(self._writers) if lines else ():
            self._send(peer, lines)
