"""Where a job runs: its device, its number of replicas and its folder."""

import os
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from ddpx.cli.schema import Config
from ddpx.errors import DDPXError
from ddpx.runtime import hardware
from ddpx.runtime.placement import from_environment

_CPU_REPLICAS = 2


def external_layout() -> tuple[int, int] | None:
    """(processes a host, hosts) if torchrun or srun has already started one process for each replica."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        return local, int(os.environ["WORLD_SIZE"]) // local
    if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        hosts = int(os.environ["SLURM_STEP_NUM_NODES"])
        return tasks // hosts, hosts
    return None


def run_name() -> str:
    """A folder name that every process of one launch arrives at, after a restart too."""
    layout = external_layout()
    if layout is None:
        return f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{os.getpid()}"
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


def rehearse(composed: DictConfig, overrides: Sequence[str]) -> bool:
    """Shrink a TPU recipe to its `rehearsal` section if no device was named and the host has no TPU."""
    if "rehearsal" not in composed or composed.device != "auto" or hardware.tpu_chips():
        return False
    given = {override.partition("=")[0].lstrip("+~") for override in overrides}
    if "trainer.max_epochs" in given:
        given.add("trainer.max_steps")
    with open_dict(composed):
        for key, value in _leaves(composed.rehearsal):
            if key not in given:
                OmegaConf.update(composed, key, value)
    composed.device = "cpu"
    return True


def _leaves(section: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, DictConfig):
            yield from _leaves(value, f"{prefix}{name!s}.")
        else:
            yield f"{prefix}{name!s}", value


def place(config: Config) -> Config:
    """Replace each `auto` of the device and the replicas with what this host offers."""
    eager = config.strategy["name"] == "ddp"
    device = _eager_device(config.device) if eager else hardware.choose_device(config.device)
    trainer = config.trainer
    external = _layout_by_hand(trainer.devices) if is_started_by_hand() else external_layout()
    present = _CPU_REPLICAS if device == "cpu" else hardware.device_count(device)
    layout = {}
    for key, found in zip(("devices", "num_nodes"), external or (present, 1), strict=True):
        asked = getattr(trainer, key)
        if external and asked not in ("auto", found):
            raise DDPXError(f"trainer.{key}={asked}, but the launcher started {found}. Leave it at auto.")
        layout[key] = found if asked == "auto" else asked
    if device == "tpu" and not external and layout["devices"] == present:
        layout["num_nodes"] = _join_pod(trainer.num_nodes)
    if device != "cpu" and layout["devices"] > present:
        raise DDPXError(
            f"trainer.devices={layout['devices']}, but this host has {present} {device.upper()}s."
        )
    if eager and device == "cpu" and trainer.sync_batchnorm:
        raise DDPXError("trainer.sync_batchnorm=true needs a GPU under strategy=ddp. Use strategy=ddpx.")
    replicas, group = layout["devices"] * layout["num_nodes"], config.strategy.get("zero_group_size")
    if group and replicas % group:
        raise DDPXError(f"strategy.zero_group_size={group} does not divide {replicas} replicas.")
    return config.model_copy(update={"device": device, "trainer": trainer.model_copy(update=layout)})


def is_started_by_hand() -> bool:
    """Whether this process was given RANK and WORLD_SIZE, as in a compose file, and not by a launcher."""
    is_given = "RANK" in os.environ and "NODE_RANK" not in os.environ and external_layout() is None
    return is_given and os.environ.get("WORLD_SIZE", "1") != "1"


def _layout_by_hand(devices: int | str) -> tuple[int, int]:
    """As `external_layout`. It also sets the variables that Lightning goes by."""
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


def _join_pod(asked: int | str) -> int:
    """Count the slice's hosts, all of which a job must use, and tell this one where they meet."""
    from ddpx.runtime.devices.tpu import pod  # Imports torch.

    hosts = pod()
    count = len(hosts.addresses)
    if asked not in ("auto", count):
        raise DDPXError(f"trainer.num_nodes={asked}, but this TPU slice has {count} hosts. Leave it at auto.")
    if count > 1:
        os.environ.setdefault("NODE_RANK", str(hosts.this_host))
        os.environ.setdefault("MASTER_ADDR", hosts.addresses[0])
        os.environ.setdefault("MASTER_PORT", str(hosts.port))
    return count


def _eager_device(requested: str) -> str:
    if requested == "tpu":
        raise DDPXError("strategy=ddp cannot use a TPU. Use strategy=ddpx, or device=cpu.")
    if requested == "gpu" and not hardware.device_count("gpu"):
        raise DDPXError("device=gpu was asked for, but this host has no GPU. Use device=cpu.")
    return "gpu" if requested != "cpu" and hardware.device_count("gpu") else "cpu"
