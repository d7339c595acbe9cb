"""A Cloud TPU: one process a chip, on one host or on every host of a pod."""

import functools
import os
from dataclasses import dataclass, replace

import torch_xla.runtime as xr
from torch_xla._internal import pjrt, tpu

from ddpx.backends.xla.devices.accelerator import Accelerator
from ddpx.backends.xla.runtime import lazy
from ddpx.collectives.job import Job
from ddpx.errors import DDPXError
from ddpx.host import hardware
from ddpx.membership.identity import RankInfo

# Each host's launcher picks a free port of its own, so a pod needs one that all know.
_POD_PORT = "29570"
# What describes one process, each with the variable that says the same of its host.
_OF_A_PROCESS = {
    "CLOUD_TPU_TASK_ID": "TPU_WORKER_ID",
    "TPU_PROCESS_BOUNDS": "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_PROCESS_ADDRESSES": None,
    "TPU_PROCESS_PORT": None,
}


@dataclass(frozen=True)
class Pod:
    addresses: tuple[str, ...]
    this_host: int

    @property
    def port(self) -> int:
        text = os.environ.get("DDPX_POD_PORT", _POD_PORT)
        if not text.isdigit() or not 0 < int(text) < 65536:
            raise DDPXError(f"DDPX_POD_PORT={text!r} is not a port number.")
        return int(text)


def _drop_presets() -> None:
    """Kaggle and others describe one process that drives the host, and torch_xla keeps what it finds set."""
    for name, of_the_host in _OF_A_PROCESS.items():
        if (value := os.environ.pop(name, None)) and of_the_host:
            os.environ.setdefault(of_the_host, value)


def _choose_chip(rank_info: RankInfo) -> None:
    listed = [chip.strip() for chip in os.environ.pop("TPU_VISIBLE_CHIPS", "").split(",") if chip.strip()]
    if len(listed) >= rank_info.local_world_size:
        os.environ["TPU_VISIBLE_CHIPS"] = listed[rank_info.local_rank]
    elif len(listed) > 1:
        raise DDPXError(
            f"TPU_VISIBLE_CHIPS={','.join(listed)} has too few chips for {rank_info.local_world_size} ranks."
        )


@functools.cache
def pod() -> Pod:
    """This slice's hosts. Cached: once the topology is set up, torch_xla mixes up process and host ids."""
    _drop_presets()
    try:
        addresses = tuple(tpu.get_worker_ips())
        return Pod(addresses, tpu.worker_id() if len(addresses) > 1 else 0)
    except (OSError, TypeError, ValueError, KeyError) as error:
        raise _unknown_slice(error) from error


def _unknown_slice(error: Exception) -> DDPXError:
    return DDPXError(
        f"torch_xla cannot tell which TPU slice this host is part of ({error!r}). It asks the cloud's "
        "metadata server or, if TPU_SKIP_MDS_QUERY is set, reads TPU_ACCELERATOR_TYPE, TPU_HOST_BOUNDS, "
        "TPU_CHIPS_PER_HOST_BOUNDS, TPU_WORKER_ID and TPU_WORKER_HOSTNAMES."
    )


class Tpu(Accelerator):
    kind = "tpu"

    def locate(self, rank_info: RankInfo) -> RankInfo:
        """A job of one takes a chip. Any other takes the whole slice: libtpu waits for every chip of it."""
        chips, local = hardware.tpu_chips(), rank_info.local_world_size
        if rank_info.world_size == 1 and chips > 1:
            return rank_info
        hosts = len(pod().addresses)
        if local != chips or rank_info.world_size not in (chips, hosts * chips):
            raise DDPXError(
                f"This job has {rank_info.world_size} processes, {local} of them on this host, but the TPU "
                f"slice has {chips} chips on each of {hosts} host(s). Run a process a chip, or a single one."
            )
        if rank_info.world_size == hosts * chips:
            return rank_info
        return replace(
            rank_info,
            rank=pod().this_host * chips + rank_info.local_rank,
            world_size=hosts * chips,
            address=pod().addresses[0],
            port=pod().port,
        )

    def plugin(self) -> str:
        return tpu.TpuPlugin().library_path()

    def start_client(self, job: Job) -> None:
        rank_info = job.rank_info
        xr.set_device_type("TPU")
        is_alone, local = rank_info.world_size == 1, (rank_info.local_rank, rank_info.local_world_size)
        _drop_presets()
        _choose_chip(rank_info)
        # torch_xla's initializers take both these steps too, but may abort where these raise.
        try:
            if is_alone:
                tpu.configure_one_chip_topology()
            else:
                tpu.configure_topology(*local)
        except (OSError, TypeError, ValueError, KeyError, AttributeError) as error:
            raise _unknown_slice(error) from error
        lazy.start()
        if is_alone:
            pjrt.initialize_singleprocess()
        else:
            pjrt.initialize_multiprocess(*local)

    def hint(self) -> str:
        return "A chip serves one process at a time: see that no earlier job still holds it."
