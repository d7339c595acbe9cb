"""Plan a job that is described by the overrides of `ddpx.train`."""

import functools
from collections.abc import Sequence
from typing import Any

from ddpx.cli.config import compose
from ddpx.cli.config.schema import Config
from ddpx.errors import DDPXError
from ddpx.planning.advice import Job
from ddpx.planning.planner import make_plan
from ddpx.planning.report import Plan
from ddpx.planning.targets import Target

_SHAPING_THE_STEP = {
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "sync_batchnorm",
}


def plan_recipe(overrides: Sequence[str], target: Target) -> Plan:
    config = compose.load(overrides)
    _check(config, target)
    strategy = {key: value for key, value in config.strategy.items() if key != "name"}
    build = functools.partial(_build, config, target.chips)
    trainer = config.trainer.model_dump(include=_SHAPING_THE_STEP)
    return make_plan(Job(build, strategy, trainer, (config.data or {}).get("batch_size")), target)


def _check(config: Config, target: Target) -> None:
    if config.strategy["name"] == "ddp":
        raise DDPXError(
            "strategy=ddp is eager, so there is no graph to plan. Use strategy=ddpx or strategy=zero."
        )
    if config.device not in ("auto", "tpu" if target.chip.platform == "tpu" else "gpu"):
        raise DDPXError(f"device={config.device} contradicts target={target.name}.")
    devices, hosts = config.trainer.devices, config.trainer.num_nodes
    given = [count for count in (devices, hosts) if isinstance(count, int)]
    if any(target.chips % count for count in given) or (
        len(given) == 2 and given[0] * given[1] != target.chips
    ):
        raise DDPXError(
            f"trainer.devices={devices} and trainer.num_nodes={hosts} do not make the {target.chips} chips "
            f"of target={target.name}. Leave both at auto."
        )
    for name in ("zero_group_size", "fsdp_group_size"):
        if (group := config.strategy.get(name)) and target.chips % group:
            raise DDPXError(
                f"strategy.{name}={group} does not divide the {target.chips} chips of {target.name}."
            )


def _build(config: Config, replicas: int, batch_size: int | None) -> tuple[Any, Any]:
    from ddpx.cli.config import build
    from ddpx.cli.job import starting

    if config.data and batch_size:
        config.data["batch_size"] = batch_size
    data = build.build_data(config)
    try:
        batch = data.example_batch()
    except (AttributeError, NotImplementedError) as error:
        raise DDPXError(
            f"A plan needs a data module whose example_batch() gives one replica's batch: {error!r}."
        ) from error
    task = build.build_task(config, data, replicas)
    starting.prepare(task, None, config.freeze)
    if callbacks := list(build.instantiate(config.callbacks, "callbacks").values()):
        own = task.configure_callbacks()
        callbacks += own if isinstance(own, Sequence) else [own]
        task.configure_callbacks = lambda: callbacks  # type: ignore[method-assign]
    return task, batch
