"""This process's membership in a job: joining it, its groups, and leaving it."""

import atexit
import functools
import os
import sys
import time
import traceback
from collections.abc import Sequence
from types import TracebackType

import torch.distributed as dist

from ddpx.backend import Backend
from ddpx.collectives.channel import Channel
from ddpx.collectives.group import Group
from ddpx.collectives.host import HostTransport
from ddpx.errors import DDPXError
from ddpx.host import processes
from ddpx.membership import rendezvous
from ddpx.membership.identity import RankInfo
from ddpx.membership.monitor import Monitor
from ddpx.membership.stopping import StopAgreement
from ddpx.patches import Changes, Span, patch
from ddpx.transport import Members, Transport

# How long a rank may wait for its device, where nothing can interrupt it, after another rank has failed.
_STUCK_SECONDS = 10.0
_current: "Job | None" = None


@functools.cache
def _tiling(ranks: tuple[int, ...], world_size: int) -> tuple[tuple[int, ...], ...] | None:
    """Complete a group to a partition of the job, as a mesh's rows are. Each part finds the same one."""
    offsets, free, parts = [rank - min(ranks) for rank in ranks], set(range(world_size)), []
    while free and free.issuperset(part := tuple(min(free) + offset for offset in offsets)):
        parts.append(part)
        free.difference_update(part)
    if not free and ranks in parts:
        return tuple(parts)
    others, size = sorted(set(range(world_size)) - set(ranks)), len(ranks)
    rest = [tuple(others[start : start + size]) for start in range(0, len(others), size)]
    return None if world_size % size else tuple(sorted([ranks, *rest]))


class Job:
    # The back end in use. One process may start several, which take turns.
    backend: Backend

    def __init__(self, rank_info: RankInfo, timeout: float, store: dist.Store | None = None) -> None:
        self.rank_info, self.timeout = rank_info, timeout
        self.transports: dict[Backend, Transport] = {}
        self._pid = os.getpid()
        self._channels: dict[tuple[int, ...], Channel] = {}
        self._cpu_clock = (time.monotonic(), time.process_time(), True)
        self._last_compiling = 0.0
        # Meet first: a missing rank gets a clear error here, and a silent wait in a device's own start-up.
        self.meeting = rendezvous.meet(rank_info, timeout, store)
        self.monitor = Monitor(rank_info.rank, self.meeting.links, self._is_compiling)
        self.monitor.on_tick = self._exit_if_stuck
        self.stop = StopAgreement(self.monitor, rank_info.world_size)

    def use(self, backend: Backend) -> None:
        """Go on with this back end, or with the one like it that has started already."""
        started = {(each.name, each.kind): each for each in self.transports}
        if (backend := started.get((backend.name, backend.kind), backend)) not in self.transports:
            self.transports[backend] = backend.start(self)
        self.backend = backend

    @property
    def world(self) -> Group:
        return self.group(range(self.rank_info.world_size))

    def channel(self, ranks: tuple[int, ...]) -> Channel:
        if ranks not in self._channels:
            self._channels[ranks] = Channel(ranks, self.meeting, self.monitor, lambda: self.timeout)
        return self._channels[ranks]

    def group(self, ranks: Sequence[int], backend: Backend | None = None) -> Group:
        """The group of these ranks. While its back end is still starting, it has the host's transport."""
        ranks, backend = tuple(ranks), backend or self.backend
        members = Members(ranks, _tiling(ranks, self.rank_info.world_size))
        transport = self.transports.get(backend) or HostTransport(backend, self.channel)
        return Group(members, self.rank_info.rank, backend, transport, self.channel, self.transports.values())

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks that this one will not call any more collectives, and why."""
        is_interrupt = isinstance(error, KeyboardInterrupt)  # Its place says nothing.
        report = "KeyboardInterrupt" if is_interrupt else "".join(traceback.format_exception(error)).rstrip()
        if self.rank_info.world_size > 1:
            self.monitor.leave(f"rank {self.rank_info.rank} raised:\n{report}", is_failure=True)

    @property
    def has_failed(self) -> bool:
        return self.monitor.rank in self.monitor.departures

    def reason_to_give_up(self, since: float) -> str | None:
        """Why a wait for other ranks that began at `since` should end. It is for waits outside `Wait`."""
        now = time.monotonic()
        if (failure := self.monitor.first_failure()) is not None:
            return failure.reason
        if self._is_compiling() or self.monitor.is_any_peer_compiling():
            self._last_compiling = now
        if now - max(since, self._last_compiling) <= self.timeout:
            return None
        silent = self.monitor.silent_ranks()
        cause = f"no sign of life from {rendezvous.name_ranks(silent)}" if silent else "a rank skipped one"
        rank = self.rank_info.rank
        return f"The collectives in rank {rank}'s step did not finish in {self.timeout:g} s: {cause}."

    def _is_compiling(self) -> bool:
        """A back end must say so and the process be busy, since a user may reset a back end's counters."""
        since, used, was_busy = self._cpu_clock
        if (now := time.monotonic()) - since > 0.5:
            was_busy = time.process_time() - used > 0.02 * (now - since)
            self._cpu_clock = (now, time.process_time(), was_busy)
        return was_busy and any(backend.is_compiling() for backend in list(self.transports))

    def _exit_if_stuck(self) -> None:
        """A device's own collectives and its compiler cannot be interrupted, except by ending the process."""
        for transport in list(self.transports.values()):
            if (since := transport.blocked_since()) is not None:
                self._limit_wait(since, transport.waits_unseen)

    def _limit_wait(self, since: float, is_unseen: bool) -> None:
        now = time.monotonic()
        failure = self.monitor.first_failure()
        if failure is not None and now - max(since, failure.at) > _STUCK_SECONDS:
            processes.exit_now(f"Rank {self.rank_info.rank} gave up waiting for its device: {failure.reason}")
        if is_unseen and failure is None and (reason := self.reason_to_give_up(since)):
            processes.exit_now(reason)

    def leave(self) -> None:
        if os.getpid() != self._pid:
            return
        for transport in self.transports.values():
            transport.close(self.has_failed)
        monitor, has_failed = self.monitor, self.has_failed
        monitor.leave(f"rank {monitor.rank} has exited", is_failure=False)
        for transport in self.transports.values():
            transport.disconnect(has_failed or monitor.first_failure() is not None)
        # Rank 0 holds the store and passes on the news, which the others need for as long as they run.
        deadline = time.monotonic() + self.timeout
        while monitor.rank == 0 and time.monotonic() < deadline and monitor.first_failure() is None:
            if len(monitor.departures) == self.rank_info.world_size:
                break
            time.sleep(0.02)


@patch("`sys.excepthook`, in a job of several ranks", Span.PROCESS, "The others must hear why a rank ended")
def _report_uncaught_errors(changes: Changes, job: Job) -> None:
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        previous(kind, error, stack)
        job.fail(error)

    changes.set(sys, "excepthook", report)


def join(backend: Backend, rank_info: RankInfo, timeout: float) -> Job:
    """Join the job, or return the one that this process is in. A job of one can give way to a larger one."""
    if _current is not None:
        have = _current.rank_info
        is_same = (have.rank, have.world_size) == (rank_info.rank, rank_info.world_size)
        if rank_info.world_size == 1 or is_same:
            _current.use(backend)
            _current.timeout = timeout
            return _current
        if have.world_size > 1 or any(each.starts_once for each in _current.transports):
            raise DDPXError(
                f"This process is rank {have.rank} of {have.world_size}, and cannot become "
                f"rank {rank_info.rank} of {rank_info.world_size}. Start a new process."
            )
    # An earlier `init_process_group` has the port. Its store serves as well.
    shares_store = dist.is_initialized() and dist.get_world_size() == rank_info.world_size > 1
    job = Job(rank_info, timeout, dist.distributed_c10d._get_default_store() if shares_store else None)
    job.use(backend)
    job.world.barrier("joining the job")
    make_current(job)
    if rank_info.world_size > 1:
        _report_uncaught_errors.keep(job)
        atexit.register(job.leave)
    return job


def make_current(job: Job) -> None:
    global _current
    _current = job


def current() -> Job:
    if _current is None:
        raise DDPXError("Call ddpx.init() first.")
    return _current


def current_or_none() -> Job | None:
    return _current
