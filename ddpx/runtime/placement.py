"""Where this process stands in its job, read from the environment and checked."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from ddpx.errors import DDPXError

_REQUIRED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True, kw_only=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    address: str = "127.0.0.1"
    port: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise DDPXError(f"RANK={self.rank} is outside a job of WORLD_SIZE={self.world_size}.")
        if not 0 <= self.local_rank < self.local_world_size <= self.world_size:
            raise DDPXError(
                f"LOCAL_RANK={self.local_rank}, LOCAL_WORLD_SIZE={self.local_world_size} and "
                f"WORLD_SIZE={self.world_size} contradict one another."
            )
        if self.world_size > 1 and not 0 < self.port < 65536:
            raise DDPXError(f"MASTER_PORT={self.port} is not a port number.")

    def as_environment(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _integer(values: Mapping[str, str], name: str, default: int = 0) -> int:
    try:
        return int(values.get(name, default))
    except ValueError:
        raise DDPXError(f"{name}={values[name]!r} is not a whole number.") from None


def _from_slurm(values: Mapping[str, str]) -> dict[str, str]:
    """Under `srun` only: a batch script itself has SLURM_NTASKS too, but is one process."""
    if "SLURM_STEP_NODELIST" not in values or _integer(values, "SLURM_NTASKS", 1) == 1:
        return {}
    # The first host of a list such as `node[03-05,9],other`.
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", values["SLURM_STEP_NODELIST"]).split(",")[0]
    # Tasks on each node, as in `2(x3),1`.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", values.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [count for count, repeats in runs for _ in range(int(repeats or 1))]
    found = {
        "RANK": values.get("SLURM_PROCID"),
        "WORLD_SIZE": values["SLURM_NTASKS"],
        "LOCAL_RANK": values.get("SLURM_LOCALID"),
        "LOCAL_WORLD_SIZE": dict(enumerate(tasks)).get(_integer(values, "SLURM_NODEID")),
        "MASTER_ADDR": first,
        "MASTER_PORT": str(15000 + _integer(values, "SLURM_JOB_ID") % 10000),
    }
    return {name: value for name, value in found.items() if value is not None}


def from_environment() -> Placement:
    """Read torchrun's variables, or SLURM's. With neither, this process is a job of one."""
    values = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    if "RANK" not in values:
        values = _from_slurm(values) | values
    if not any(name in values for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")):
        return Placement()
    world_size = _integer(values, "WORLD_SIZE")
    if world_size != 1 and (missing := [name for name in _REQUIRED if name not in values]):
        given = [f"{name}={values[name]}" for name in (*_REQUIRED, "LOCAL_RANK") if name in values]
        raise DDPXError(f"The environment has {', '.join(given)} but lacks {', '.join(missing)}.")
    local_rank = _integer(values, "LOCAL_RANK")
    return Placement(
        rank=_integer(values, "RANK"),
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=_integer(values, "LOCAL_WORLD_SIZE", local_rank + 1),
        address=values.get("MASTER_ADDR", "127.0.0.1"),
        port=_integer(values, "MASTER_PORT"),
    )


def on_this_host(count: int) -> list[Placement]:
    """A job of `count` local processes, meeting at a free port."""
    port = free_port()
    return [
        Placement(rank=rank, world_size=count, local_rank=rank, local_world_size=count, port=port)
        for rank in range(count)
    ]
