"""Who this process is. Nothing else in ddpx reads the variables of torchrun, SLURM or another launcher."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ddpx.errors import DDPXError

_REQUIRED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True, kw_only=True)
class RankInfo:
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
    """torchrun's variables from `srun`'s. A batch script has SLURM_NTASKS too, but is one process."""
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


def from_environment() -> RankInfo:
    """Read torchrun's variables, or SLURM's. With neither, this process is a job of one."""
    values = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    if "RANK" not in values:
        values = _from_slurm(values) | values
    if not any(name in values for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")):
        return RankInfo()
    world_size = _integer(values, "WORLD_SIZE")
    if world_size != 1 and (missing := [name for name in _REQUIRED if name not in values]):
        given = [f"{name}={values[name]}" for name in (*_REQUIRED, "LOCAL_RANK") if name in values]
        raise DDPXError(f"The environment has {', '.join(given)} but lacks {', '.join(missing)}.")
    local_rank = _integer(values, "LOCAL_RANK")
    return RankInfo(
        rank=_integer(values, "RANK"),
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=_integer(values, "LOCAL_WORLD_SIZE", local_rank + 1),
        address=values.get("MASTER_ADDR", "127.0.0.1"),
        port=_integer(values, "MASTER_PORT"),
    )


def on_this_host(count: int) -> list[RankInfo]:
    """A job of `count` local processes, meeting at a free port."""
    port = free_port()
    return [
        RankInfo(rank=rank, world_size=count, local_rank=rank, local_world_size=count, port=port)
        for rank in range(count)
    ]


def external_layout() -> tuple[int, int] | None:
    """(processes a host, hosts) if torchrun or srun has already started one process for each replica."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        return local, int(os.environ["WORLD_SIZE"]) // local
    if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        hosts = int(os.environ["SLURM_STEP_NUM_NODES"])
        return tasks // hosts, hosts
    return None


def launch_name() -> str | None:
    """A name that is the same for every process that torchrun or srun started, after a restart too."""
    layout = external_layout()
    if layout is None:
        return None
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return f"slurm-{os.environ['SLURM_JOB_ID']}"
    name = os.environ["TORCHELASTIC_RUN_ID"]
    if name == "none":
        if layout[1] > 1:
            raise DDPXError(
                "The hosts need one name for the run: give torchrun --rdzv-id, or set hydra.run.dir."
            )
        # The file is <a folder that torchrun makes once>/attempt_N/<rank>/error.json.
        name = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[2].name.removeprefix("none_")
    return "torchrun-" + re.sub(r"[^\w.-]", "_", name)


def is_started_by_hand() -> bool:
    """Whether this process was given RANK and WORLD_SIZE, as in a compose file, and not by a launcher."""
    return "RANK" in os.environ and "NODE_RANK" not in os.environ and not (external_layout() or is_alone())


def given_layout(devices: int | str) -> tuple[int, int] | None:
    """As `external_layout`, for a process started by hand too. For that, it sets NODE_RANK."""
    if not is_started_by_hand():
        return external_layout()
    given = from_environment()
    local = given.local_world_size
    is_local = [name in os.environ for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if not any(is_local):  # A process is a host, and starts that host's other replicas.
        os.environ["NODE_RANK"] = str(given.rank)
        return 1 if devices == "auto" else int(devices), given.world_size
    if not all(is_local) or given.world_size % local or given.rank % local != given.local_rank:
        raise DDPXError(
            "Set both LOCAL_RANK and LOCAL_WORLD_SIZE or neither, and give each host an equal number of "
            "neighbouring ranks."
        )
    os.environ["NODE_RANK"] = str(given.rank // local)
    return local, given.world_size // local


def is_alone() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1"


def has_local_rank() -> bool:
    return "LOCAL_RANK" in os.environ


def local_world_size() -> int:
    """The number of ranks on this host, or 0 if no launcher has said."""
    values = {name: value for name, value in os.environ.items() if value}
    return _integer(_from_slurm(values) | values, "LOCAL_WORLD_SIZE")


def may_be_confined() -> bool:
    """Whether this is one of several tasks, of which each may see other GPUs. torchrun confines none."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "CUDA_VISIBLE_DEVICES" in os.environ  # A wrapper may have set it for each.
    return has_local_rank() or (_integer(os.environ, "SLURM_NTASKS", 1) > 1 and "SLURM_LOCALID" in os.environ)


def node_rank_from_rank(processes: int, hosts: int) -> int | None:
    """This host's number, if RANK is given and NODE_RANK is not. RANK may count hosts or processes."""
    if "NODE_RANK" in os.environ or not os.environ.get("RANK", "").isdigit():
        return None
    stride = 1 if os.environ.get("WORLD_SIZE") == str(hosts) else processes
    return int(os.environ["RANK"]) // stride if hosts > 1 else 0


def check_layout(processes: int, hosts: int) -> None:
    """Check the environment of a job in which each host's first process starts the others."""
    values = os.environ
    if (size := values.get("WORLD_SIZE")) not in (None, str(processes * hosts), str(hosts)):
        raise DDPXError(f"WORLD_SIZE={size} contradicts devices={processes} and num_nodes={hosts}.")
    if hosts == 1 and not has_local_rank() and values.get("RANK", "0") != "0":
        raise DDPXError(
            f"RANK={values['RANK']} contradicts num_nodes=1, where this process starts the other "
            f"ranks. For one replica a host, pass devices=1 and num_nodes={processes}."
        )
    lacking = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in values]
    lacking = lacking or ([] if {"NODE_RANK", "GROUP_RANK", "RANK"} & values.keys() else ["NODE_RANK"])
    if hosts > 1 and lacking:
        raise DDPXError(f"num_nodes={hosts}, but the environment lacks {', '.join(lacking)}.")


def default_to_host(index: int, address: str, port: int) -> None:
    """Tell the processes that this one starts which host they are on, unless the user has."""
    for name, value in {"NODE_RANK": index, "MASTER_ADDR": address, "MASTER_PORT": port}.items():
        os.environ.setdefault(name, str(value))


def launcher_holds_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def torchrun_attempt() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def hide_slurm_tasks(environment: dict[str, str]) -> None:
    """In a one-task SLURM job, Lightning would otherwise wait for srun to start the other ranks."""
    environment.pop("SLURM_NTASKS", None)


def was_requeued() -> bool:
    return bool(os.environ.get("SLURM_RESTART_COUNT"))
