"""What the monitor costs rank 0 while a large job waits: `python -m benchmarks.monitor_load [RANKS]`.

Rank 0 is this process. One child holds the real monitors of all the other ranks, linked over loopback.
"""

import os
import resource
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass

from ddpx.errors import DDPXError
from ddpx.membership.monitor import Message, Monitor
from ddpx.membership.waiting import POLL_SECONDS, Wait


@dataclass
class Load:
    cores: float
    reports_a_second: float
    seconds_to_hear_of_a_death: float
    # What the last rank was told.
    message: str


class _Counting(Monitor):
    heard = 0

    def _receive(self, peer: int, message: Message) -> None:
        self.heard += 1
        super()._receive(peer, message)


def _other_ranks(ranks: int, port: int, orders: socket.socket) -> None:
    links = {rank: socket.create_connection(("127.0.0.1", port)) for rank in range(1, ranks)}
    monitors = [Monitor(rank, {0: link}, lambda: False) for rank, link in links.items()]
    orders.sendall(b"ready")
    orders.recv(1)
    never = threading.Event()
    links[ranks // 2].shutdown(socket.SHUT_RDWR)
    try:
        Wait(monitors[-1], "all_reduce", tuple(range(ranks)), 60).until(lambda: never.wait(POLL_SECONDS))
    except DDPXError as error:
        orders.sendall(str(error).encode())


def measure(ranks: int, seconds: float) -> Load:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8 * ranks + 64), hard))
    orders, theirs = socket.socketpair()
    with socket.create_server(("127.0.0.1", 0), backlog=ranks) as listener:
        if not (child := os.fork()):
            try:
                _other_ranks(ranks, listener.getsockname()[1], theirs)
            finally:
                os._exit(0)
        links = {rank: listener.accept()[0] for rank in range(1, ranks)}
    try:
        orders.settimeout(120)
        monitor = _Counting(0, links, lambda: False)
        orders.recv(5)
        time.sleep(1)  # Each has then been told how often to report.
        before, used = monitor.heard, time.process_time()
        time.sleep(seconds)
        cores, rate = (time.process_time() - used) / seconds, (monitor.heard - before) / seconds
        orders.sendall(b"!")
        started, message = time.monotonic(), orders.recv(4096).decode()
        return Load(cores, rate, time.monotonic() - started, message)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


if __name__ == "__main__":
    print(measure(int(sys.argv[1]) if sys.argv[1:] else 1024, seconds=10))
