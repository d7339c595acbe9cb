"""In NCCL's place: torch's gloo, which has the same interface, and a GPU that may lag behind the host."""

import threading
import weakref

import torch
import torch.distributed as dist

from ddpx.backends.native.nccl import NcclTransport
from ddpx.collectives import job


class Work:
    """As NCCL's does, it owns its tensors for as long as it lives."""

    alive = weakref.WeakSet()  # noqa: RUF012

    def __init__(self, name, work, tensors):
        self.name, self.work, self.tensors = name, work, tensors
        Work.alive.add(self)

    def is_completed(self):
        return self.work.is_completed() and not Communicator.is_lagging

    def wait(self):
        Communicator.log.append(("wait", self.name))
        if not Communicator.host_runs_ahead:
            try:
                self.work.wait()
            except RuntimeError as error:
                raise dist.DistBackendError(str(error)) from None


class Event:
    def record(self, stream):
        pass

    def query(self):
        return not Communicator.is_lagging


class Communicator:
    log = []  # noqa: RUF012
    # Whether `wait` returns at once, as NCCL's does. The results cannot be read then.
    host_runs_ahead = False
    # Whether the GPU has yet to reach any of the calls.
    is_lagging = False

    def __init__(self, store, index, size):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self.gloo, self.store, self.index, self.size = (
            dist.ProcessGroupGloo(store, index, size, options),
            store,
            index,
            size,
        )

    def __getattr__(self, name):
        def launch(*arguments):
            Communicator.log.append(("launch", name))
            return Work(name, getattr(self.gloo, name)(*arguments), arguments)

        return launch

    def _reduce_scatter_base(self, result, tensor, options):
        """gloo's own never reports that it is complete."""
        Communicator.log.append(("launch", "_reduce_scatter_base"))
        work = self.gloo._reduce_scatter_base(result, tensor, options)
        work.wait()
        return Work("_reduce_scatter_base", Done(), (result, tensor))

    def shutdown(self):
        """NCCL's waits for the other ranks of the host."""
        self.store.set(f"ended/{self.index}", "")
        while not self.store.check([f"ended/{index}" for index in range(self.size)]):
            threading.Event().wait(0.05)

    def abort(self):
        assert self.log[-1][0] in ("group", "abort")
        self.log.append(("abort", None))

    def _group_start(self):
        self.log.append(("group", None))

    def _group_end(self):
        pass


class Done:
    def is_completed(self):
        return True

    wait = is_completed


def use(connect=Communicator):
    """Send this rank's CPU tensors the way that CUDA tensors go."""
    torch.cpu.Event, current = Event, job.current()
    current.transports[current.backend] = NcclTransport(current, torch.device("cpu"), connect)
    return current.world
