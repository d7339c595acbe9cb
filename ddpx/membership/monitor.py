"""A side channel on which ranks say that they are alive, where they are, and why they left.

gloo can only report that some connection closed or timed out. With this, a waiting rank can name the
rank at fault, stop at once when a peer is gone, and keep waiting while a peer compiles. Every rank
holds one connection to rank 0, which passes news on. Messages are lines of JSON.
"""

import asyncio
import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

TICK_SECONDS = 0.2
_SILENT_AFTER_SECONDS = 1.0
Message = dict[str, Any]


@dataclass
class Peer:
    """The last word from a rank."""

    entered: dict[str, int] = field(default_factory=dict)
    compiling: bool = False
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self.heard_at > _SILENT_AFTER_SECONDS


@dataclass
class Departure:
    reason: str
    is_failure: bool
    at: float = field(default_factory=time.monotonic)


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Monitor:
    def __init__(self, rank: int, links: dict[int, socket.socket], is_compiling: Callable[[], bool]) -> None:
        self.rank = rank
        self.peers = {peer: Peer() for peer in links}
        # In order of arrival, so that the first failure is the cause of the rest.
        self.departures: dict[int, Departure] = {}
        # How many collectives this rank has entered in each group.
        self.entered: dict[str, int] = {}
        self.is_waiting = False
        self.handlers: dict[str, Callable[[Message], None]] = {"left": self._on_left}
        self.on_tick: Callable[[], None] = lambda: None
        self._is_compiling = is_compiling
        self._links = links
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
            self._loop.call_soon_threadsafe(self._send_to_all, message | {"rank": self.rank})
            self._loop.call_soon_threadsafe(sent.set)
            if threading.current_thread().name != "ddpx-monitor":
                sent.wait(1)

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
        while True:
            if self.rank != 0:
                status = {"entered": dict(self.entered), "compiling": self._is_compiling()}
                self._send(0, {"kind": "status", "waiting": self.is_waiting, **status})
            self.on_tick()
            await asyncio.sleep(TICK_SECONDS)

    async def _listen(self, peer: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._receive(peer, json.loads(line))
        self._writers.pop(peer).close()
        if peer not in self.departures:
            reason = f"rank {peer} died (it was killed, or it crashed)"
            self._receive(peer, {"kind": "left", "rank": peer, "reason": reason, "failure": True})

    def _receive(self, peer: int, message: Message) -> None:
        if message["kind"] == "status":
            self.peers[peer] = Peer(message["entered"], message["compiling"])
            self._send(peer, {"kind": "table", "rows": self._table(in_full=message["waiting"])})
        elif message["kind"] == "table":
            for rank, entered, compiling, age in message["rows"]:
                self.peers[rank] = Peer(entered, compiling, time.monotonic() - age)
        else:
            if self.rank == 0:
                self._send_to_all(message)
            if handler := self.handlers.get(message["kind"]):
                handler(message)

    def _table(self, in_full: bool) -> list[Any]:
        """Only a waiting rank gets every row, or traffic would grow with the square of the job."""
        now = time.monotonic()
        others = self.peers.items() if in_full else ()
        rows = [(rank, peer.entered, peer.compiling, now - peer.heard_at) for rank, peer in others]
        return [(0, dict(self.entered), self._is_compiling(), 0.0), *rows]

    def _on_left(self, message: Message) -> None:
        if "entered" in message:
            self.peers[message["rank"]] = Peer(message["entered"])
        self.departures.setdefault(message["rank"], Departure(message["reason"], message["failure"]))

    def _send(self, peer: int, message: Message) -> None:
        if peer in self._writers and not self._writers[peer].is_closing():
            self._writers[peer].write(encode(message))

    def _send_to_all(self, message: Message) -> None:
        for peer in list(self._writers):
            if peer != message["rank"]:
                self._send(peer, message)
