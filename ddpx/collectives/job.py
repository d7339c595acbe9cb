"""This process's membership in a job: joining it, its groups, and leaving it."""

import atexit
import contextlib
import math
import os
import sys
import time
import traceback
from collections.abc import Sequence
from datetime import timedelta
from types import TracebackType

import torch
import torch.distributed as dist

from ddpx.collectives import rendezvous
from ddpx.collectives.channel import Channel
from ddpx.collectives.gloo import GraphTransport, HostTransport
from ddpx.collectives.group import Group
from ddpx.collectives.monitor import Monitor
from ddpx.collectives.native import NativeTransport
from ddpx.collectives.stopping import StopAgreement
from ddpx.collectives.transport import Members, Transport
from ddpx.errors import DDPXError
from ddpx.runtime import devices, processes, reads, xla, xm_routing
from ddpx.runtime.devices.base import Device
from ddpx.runtime.placement import Placement

# How long a rank may stay inside XLA, where nothing can interrupt it, after another rank has failed.
_STUCK_SECONDS = 10.0
_current: "Job | None" = None


def seconds(timeout: float | timedelta) -> float:
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise DDPXError(f"timeout={timeout!r} is not a positive number of seconds or a timedelta.")
    return float(value)


class Job:
    def __init__(
        self, device: Device, placement: Placement, timeout: float, store: dist.Store | None
    ) -> None:
        self.placement, self.timeout = placement, timeout
        self._pid = os.getpid()
        self._channels: dict[tuple[int, ...], Channel] = {}
        self._cpu_clock = (time.monotonic(), time.process_time(), True)
        self._last_compiling = 0.0
        # Meet first: a missing rank gets a clear error here, and a silent wait in a device's own start-up.
        self.meeting = rendezvous.meet(placement, timeout, store)
        self.monitor = Monitor(placement.rank, self.meeting.links, self._is_compiling)
        self.monitor.on_tick = self._exit_if_stuck
        self.stop = StopAgreement(self.monitor, placement.world_size)
        device.agree(placement, self.meeting.store)
        self.device = devices.start(device, placement)
        self._host = HostTransport(self.channel)
        self.transport: Transport = self._host
        self.transport = self._graph_transport()
        self.world = self.group(range(placement.world_size))
        reads.access.has_unlaunched_collectives = self.transport.has_unlaunched
        reads.access.raise_if_collective_failed = self.transport.raise_if_failed
        self.world.barrier("joining the job")

    def channel(self, ranks: tuple[int, ...]) -> Channel:
        if ranks not in self._channels:
            self._channels[ranks] = Channel(ranks, self.meeting, self.monitor, lambda: self.timeout)
        return self._channels[ranks]

    def group(self, ranks: Sequence[int]) -> Group:
        ranks = tuple(ranks)
        members = Members(ranks, (ranks,) if len(ranks) == self.placement.world_size else None)
        return Group(members, self.placement.rank, self.transport, self._host, self.channel)

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks that this one will not call any more collectives, and why."""
        report = "".join(traceback.format_exception(error)).rstrip()
        if self.placement.world_size > 1:
            self.monitor.leave(f"rank {self.placement.rank} raised:\n{report}", is_failure=True)

    @property
    def has_failed(self) -> bool:
        return self.monitor.rank in self.monitor.departures

    def _graph_transport(self) -> Transport:
        if self.placement.world_size > 1:
            xm_routing.install(self.placement, lambda groups: self._xm_group(groups).lazy())
        if self.device.has_collectives:
            return NativeTransport(self._replica_ids(), self.placement.rank)
        return GraphTransport(self.channel, lambda reason: self.monitor.leave(reason, is_failure=True))

    def _replica_ids(self) -> list[int]:
        everyone = self.group(range(self.placement.world_size))
        return everyone.gather_objects(self.device.replica_id(self.placement), "joining the job")

    def _xm_group(self, groups: list[list[int]]) -> Group:
        return self.world.subgroup(groups) if groups else self.world

    def _is_compiling(self) -> bool:
        """XLA's counters say so, and the process is busy: a user may have reset only some of the counters."""
        since, used, was_busy = self._cpu_clock
        if (now := time.monotonic()) - since > 0.5:
            was_busy = time.process_time() - used > 0.02 * (now - since)
            self._cpu_clock = (now, time.process_time(), was_busy)
        return was_busy and xla.is_compiling()

    def _exit_if_stuck(self) -> None:
        """XLA's own collectives, and its compiler, wait with no way out but to end the process."""
        since, now = reads.access.blocked_since, time.monotonic()
        if since is None:
            return
        failure = self.monitor.first_failure()
        if failure is not None and now - max(since, failure.at) > _STUCK_SECONDS:
            processes.exit_now(f"Rank {self.placement.rank} gave up waiting for its device: {failure.reason}")
        if not self.device.has_collectives:
            return
        self.monitor.is_waiting = now - since > 1
        peers = list(self.monitor.peers.items())
        if self._is_compiling() or any(peer.compiling and not peer.is_silent for _, peer in peers):
            self._last_compiling = now
        elif now - max(since, self._last_compiling) > self.timeout:
            silent = [rank for rank, peer in peers if peer.is_silent]
            cause = (
                f"no sign of life from {rendezvous.name_ranks(silent)}" if silent else "a rank skipped one"
            )
            processes.exit_now(
                f"The collectives in rank {self.placement.rank}'s step did not finish "
                f"in {self.timeout:g} s: {cause}."
            )

    def leave(self) -> None:
        if os.getpid() != self._pid or self.placement.world_size == 1:
            return
        transport, monitor = self.transport, self.monitor
        if not self.has_failed:
            # The other ranks may be waiting in a collective that this one traced and never needed.
            with contextlib.suppress(RuntimeError):
                if transport.has_unlaunched():
                    xla.launch_pending()
        # torch_xla's own exit handler waits with the GIL held, and exits with code 1 on a stored error.
        reads.access.raise_if_collective_failed = lambda: None
        for _ in range(2):
            with contextlib.suppress(RuntimeError):
                xla.wait_for_device()
        if isinstance(transport, GraphTransport) and transport.failure and not transport.failure_was_raised:
            processes.exit_now(transport.failure)
        if not self.has_failed and reads.access.kernel_failure is None:
            try:
                reads.check_values()
            except DDPXError as error:
                processes.exit_now(str(error))
        monitor.leave(f"rank {monitor.rank} has exited", is_failure=False)
        # Rank 0 holds the store and passes on the news, which the others need for as long as they run.
        deadline = time.monotonic() + self.timeout
        while monitor.rank == 0 and time.monotonic() < deadline and monitor.first_failure() is None:
            if len(monitor.departures) == self.placement.world_size:
                break
            time.sleep(0.02)


def _report_uncaught_errors(job: Job) -> None:
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        previous(kind, error, stack)
        job.fail(error)

    sys.excepthook = report


def join(device: Device, placement: Placement, timeout: float) -> Job:
    """Join the job, or return the one that this process is in. A job of one can give way to a larger one."""
    global _current
    if _current is not None:
        devices.start(device, placement)
        have = _current.placement
        if placement.world_size == 1 or (have.rank, have.world_size) == (
            placement.rank,
            placement.world_size,
        ):
            _current.timeout = timeout
            return _current
        if have.world_size > 1 or device.has_collectives:
            raise DDPXError(
                f"This process is rank {have.rank} of {have.world_size}, and cannot become "
                f"rank {placement.rank} of {placement.world_size}. Start a new process."
            )
    # An earlier `init_process_group` has the port. Its store serves as well.
    shares_store = dist.is_initialized() and dist.get_world_size() == placement.world_size > 1
    store = dist.distributed_c10d._get_default_store() if shares_store else None
    _current = Job(device, placement, timeout, store)
    xla.set_seed(torch.initial_seed() + placement.rank)
    _report_uncaught_errors(_current)
    atexit.register(_current.leave)
    return _current


def current() -> Job:
    if _current is None:
        raise DDPXError("Call ddpx.init() first.")
    return _current


def current_or_none() -> Job | None:
    return _current
