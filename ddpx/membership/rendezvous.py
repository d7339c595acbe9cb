"""Bring the ranks of a job together, or say within the timeout who is missing and why."""

import contextlib
import errno
import ipaddress
import itertools
import json
import resource
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from ddpx.background import in_background
from ddpx.errors import DDPXError, listed
from ddpx.membership import identity
from ddpx.membership.identity import RankInfo
from ddpx.membership.monitor import Message, encode

T = TypeVar("T")
_meetings = itertools.count()
_MOST_NAMED = 16
# On rank 0: the monitor's link, the store's, and gloo's in the world and in one more group.
_DESCRIPTORS_A_RANK, _DESCRIPTORS_FOR_THE_USER = 4, 1024


@dataclass
class Meeting:
    store: dist.Store
    # Rank 0 has a link to every other rank, and they have one to rank 0.
    links: dict[int, socket.socket] = field(default_factory=dict)
    # Where the other ranks can reach this one. gloo's own guess, the host name, is often a loopback address.
    address: str = "127.0.0.1"


def name_ranks(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {listed(map(str, ranks), _MOST_NAMED)}"


def _allow_descriptors(world_size: int) -> None:
    """Raise the limit on open files. Most systems start a process with 1,024, and let it ask for more."""
    needed = _DESCRIPTORS_A_RANK * world_size
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise DDPXError(
            f"A job of {world_size} ranks needs {needed} open files, and this process may have {hard}. "
            "Raise the hard limit: `ulimit -Hn`, or `--ulimit nofile=` for a container."
        )
    wanted = needed + _DESCRIPTORS_FOR_THE_USER
    if soft >= 0 and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _listen(rank_info: RankInfo, port: int) -> socket.socket:
    if _is_loopback(rank_info.address):
        family = socket.AF_INET6 if ":" in rank_info.address else socket.AF_INET
        return socket.create_server((rank_info.address, port), family=family, backlog=4096)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def _own_address(link: socket.socket) -> str:
    return link.getsockname()[0].removeprefix("::ffff:")


def _read_line(link: socket.socket) -> Message:
    """Read one message byte by byte, so that what follows is left for the monitor."""
    line = b""
    while not line.endswith(b"\n"):
        if not (byte := link.recv(1)):
            raise ConnectionError("the connection closed")
        line += byte
    return json.loads(line)


class _Rendezvous:
    def __init__(self, rank_info: RankInfo, timeout: float) -> None:
        self.rank_info, self.timeout = rank_info, timeout
        self.deadline = time.monotonic() + timeout
        self.master = f"MASTER_ADDR={rank_info.address}, MASTER_PORT={rank_info.port}"

    @property
    def remaining(self) -> float:
        return max(self.deadline - time.monotonic(), 0.01)

    def error(self, cause: str) -> DDPXError:
        return DDPXError(f"Rank {self.rank_info.rank} could not join the job: {cause}.")

    def open_store(self) -> dist.Store:
        here, patience = self.rank_info, timedelta(seconds=self.timeout)
        if here.rank == 0 and not identity.launcher_holds_store():
            try:
                listener = _listen(here, here.port)
            except OSError as error:
                taken = error.errno == errno.EADDRINUSE
                cause = "the port is taken; choose another" if taken else str(error)
                raise self.error(f"it cannot listen at {self.master}: {cause}") from None
            own = here.address if _is_loopback(here.address) else "127.0.0.1"
            return dist.TCPStore(
                own, here.port, None, True, patience, False, master_listen_fd=listener.detach()
            )
        while True:
            try:
                socket.create_connection((here.address, here.port), min(self.remaining, 5)).close()
                break
            except OSError as error:
                if time.monotonic() > self.deadline:
                    cause = f"rank 0 did not listen at {self.master} within {self.timeout:g} s ({error})"
                    raise self.error(cause) from None
                time.sleep(0.05)
        return self.answer_of(lambda: dist.TCPStore(here.address, here.port, None, False, patience))

    def answer_of(self, request: Callable[[], T]) -> T:
        try:
            return in_background(request).result(self.remaining)
        except (TimeoutError, RuntimeError) as error:
            cause = f"rank 0 did not answer at {self.master} within {self.timeout:g} s"
            raise self.error(f"{cause}. It never joined, or another program has the port") from error

    def receive_ranks(self, store: dist.Store) -> Meeting:
        links: dict[int, socket.socket] = {}
        refused: list[socket.socket] = []
        with _listen(self.rank_info, 0) as listener:
            store.set("monitor", str(listener.getsockname()[1]))
            problem = self._accept(listener, links, refused)
        addresses = [_own_address(link) for link in links.values()]
        address = min(addresses, key=_is_loopback, default="")
        for link in [*links.values(), *refused]:
            with contextlib.suppress(OSError):
                link.sendall(encode({"problem": problem, "address": address}))
        if problem:
            raise self.error(problem)
        return Meeting(store, links, address)

    def _accept(
        self, listener: socket.socket, links: dict[int, socket.socket], refused: list[socket.socket]
    ) -> str | None:
        size = self.rank_info.world_size
        while len(links) < size - 1:
            if time.monotonic() > self.deadline:
                missing = [rank for rank in range(1, size) if rank not in links]
                return f"{name_ranks(missing)} did not join within {self.timeout:g} s"
            try:
                listener.settimeout(self.remaining)
                link, _ = listener.accept()
                link.settimeout(min(self.remaining, 5))
                hello = _read_line(link)
                rank, their_size = hello["rank"], hello["world_size"]
            except (OSError, ValueError, KeyError, TypeError):
                continue
            if their_size != size or rank in links:
                refused.append(link)
                if their_size != size:
                    return f"rank {rank} has WORLD_SIZE={their_size}, but rank 0 has WORLD_SIZE={size}"
                return f"two processes have RANK={rank}"
            links[rank] = link
        return None

    def call_rank_zero(self, store: dist.Store) -> Meeting:
        here = self.rank_info
        port = int(self.answer_of(lambda: store.get("monitor")))
        try:
            link = socket.create_connection((here.address, port), self.remaining)
            link.sendall(encode({"rank": here.rank, "world_size": here.world_size}))
            # Rank 0 started its clock before now, and knows who is missing.
            link.settimeout(self.timeout + 1)
            welcome = _read_line(link)
        except OSError as error:
            cause = f"rank 0 is gone, or the job at {self.master} already has all its ranks ({error})"
            raise self.error(cause) from None
        if welcome["problem"]:
            raise self.error(welcome["problem"])
        own = _own_address(link)
        return Meeting(store, {0: link}, welcome["address"] if _is_loopback(own) else own)


def meet(rank_info: RankInfo, timeout: float, store: dist.Store | None = None) -> Meeting:
    """Join the job, through `store` if the ranks already share one."""
    if rank_info.world_size == 1:
        return Meeting(dist.HashStore())
    _allow_descriptors(rank_info.world_size)
    rendezvous = _Rendezvous(rank_info, timeout)
    # torchrun's store outlives the attempts that it restarts.
    prefix = f"ddpx/{identity.torchrun_attempt()}/{next(_meetings)}"
    store = dist.PrefixStore(prefix, store or rendezvous.open_store())
    return rendezvous.receive_ranks(store) if rank_info.rank == 0 else rendezvous.call_rank_zero(store)
