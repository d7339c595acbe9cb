"""What TPUs and GPUs share: a client that spans the job, and that is checked once it has started."""

import atexit
import contextlib
from abc import abstractmethod

from ddpx.backends.xla.devices.base import Device
from ddpx.backends.xla.ops import native_ops
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.caching import plugin_entry
from ddpx.collectives.group import Group
from ddpx.collectives.job import Job
from ddpx.errors import DDPXError


def _finish_running_graphs() -> None:
    """torch_xla's own exit hook runs next, and waits with the GIL held, which the plugin's callbacks need."""
    with contextlib.suppress(RuntimeError):
        lazy.wait_for_device()


class Accelerator(Device):
    has_collectives = True
    queues_steps = True

    @abstractmethod
    def plugin(self) -> str:
        """The path of its PJRT plugin."""

    @abstractmethod
    def start_client(self, job: Job) -> None: ...

    @abstractmethod
    def hint(self) -> str:
        """The likeliest reason why the client did not start."""

    def start(self, job: Job) -> None:
        name, rank_info = self.kind.upper(), job.rank_info
        if lazy.is_started():
            raise DDPXError(
                f"XLA has already started in this process, so ddpx cannot give it a {name} of its own. "
                "Make no XLA tensor before ddpx.init(), or before the Trainer runs."
            )
        try:
            self.start_client(job)
            own, in_job = native_ops.device_counts()
        except DDPXError:
            raise
        except (RuntimeError, OSError) as error:
            cause = str(error).strip().splitlines()[0].rstrip(".")
            raise DDPXError(f"XLA could not start on the {name}: {cause}. {self.hint()}") from error
        # With any other count, collectives would silently leave ranks out or wait for ever.
        if (own, in_job) != (1, rank_info.world_size):
            raise DDPXError(
                f"XLA sees {in_job} {name} device(s), {own} of them in this process, but ddpx needs "
                f"one in each of {rank_info.world_size} processes."
            )
        lazy.follow_matmul_precision()
        atexit.register(_finish_running_graphs)

    def route_compiles(self) -> None:
        plugin_entry.route(self.plugin())

    def replica_ids(self, everyone: Group) -> list[int]:
        return everyone.gather_objects(native_ops.replica_id(), "joining the job")
