"""Where a job runs: its device, its number of replicas and its folder."""

import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from ddpx import storage
from ddpx.backends import registry
from ddpx.cli.config.schema import Config
from ddpx.errors import DDPXError
from ddpx.host import hardware
from ddpx.membership import identity

_CPU_REPLICAS = 2


def run_name() -> str:
    return identity.launch_name() or f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{os.getpid()}"


def local_folder(run_dir: Any) -> str:
    """A run whose `run_dir` is a URL works in a folder on this host too."""
    return (
        f"outputs/{run_name()}"
        if run_dir is None or storage.is_url(run_dir)
        else str(storage.at(str(run_dir)))
    )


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
    is_ddp = config.strategy["name"] == "ddp"
    if is_ddp and config.device == "tpu":
        raise DDPXError("strategy=ddp cannot use a TPU. Use strategy=ddpx, or device=cpu.")
    backend, device = registry.choose(
        "eager" if is_ddp else config.strategy.get("backend", "auto"), config.device
    )
    registry.check(backend, config.strategy)
    trainer = config.trainer
    external = identity.given_layout(trainer.devices)
    present = _CPU_REPLICAS if device == "cpu" else hardware.device_count(device)
    layout = {}
    for key, found in zip(("devices", "num_nodes"), external or (present, 1), strict=True):
        asked = getattr(trainer, key)
        if external and asked not in ("auto", found):
            raise DDPXError(f"trainer.{key}={asked}, but the launcher started {found}. Leave it at auto.")
        layout[key] = found if asked == "auto" else asked
    if device == "tpu" and not external and layout["devices"] == present:
        layout["num_nodes"] = _join_pod(trainer.num_nodes)
    if not hardware.has_room(device, int(layout["devices"]), bool(external) and identity.may_be_confined()):
        raise DDPXError(
            f"trainer.devices={layout['devices']}, but this host has {present} {device.upper()}s."
        )
    if is_ddp and device == "cpu" and trainer.sync_batchnorm:
        raise DDPXError("trainer.sync_batchnorm=true needs a GPU under strategy=ddp. Use strategy=ddpx.")
    replicas = layout["devices"] * layout["num_nodes"]
    for name in ("zero_group_size", "fsdp_group_size"):
        if (group := config.strategy.get(name)) and replicas % group:
            raise DDPXError(f"strategy.{name}={group} does not divide {replicas} replicas.")
    return config.model_copy(update={"device": device, "trainer": trainer.model_copy(update=layout)})


def _join_pod(asked: int | str) -> int:
    """Count the slice's hosts, all of which a job must use, and tell this one where they meet."""
    from ddpx.backends.xla.devices.tpu import pod  # Imports torch.

    hosts = pod()
    count = len(hosts.addresses)
    if asked not in ("auto", count):
        raise DDPXError(f"trainer.num_nodes={asked}, but this TPU slice has {count} hosts. Leave it at auto.")
    if count > 1:
        identity.default_to_host(hosts.this_host, hosts.addresses[0], hosts.port)
    return count
