"""ddpx for a loop of your own."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch

from ddpx.collectives import backend, functional, job
from ddpx.errors import DDPXError
from ddpx.parallel.ddp import DistributedDataParallel
from ddpx.runtime import devices, hardware, placement, processes, reads, xla
from ddpx.runtime.placement import Placement
from ddpx.runtime.spawn import spawn
from ddpx.step import libraries, optimizers
from ddpx.step.explain import Journal
from ddpx.step.runner import Call, StepRunner

P = ParamSpec("P")
R = TypeVar("R")


def start(
    kind: str, place: Placement, timeout: float, cache_dir: str | os.PathLike[str] | None = None
) -> job.Job:
    """Start the device and join the job, for `init` and for the Lightning strategy alike."""
    processes.follow_parent()
    device = devices.describe(kind)
    joined = job.join(device, device.place(place), timeout)
    joined.device.use_compile_cache(cache_dir, joined.placement)
    functional.install()
    optimizers.install()
    libraries.install()
    return joined


def init(device: str = "auto", timeout: float | timedelta = 1800) -> torch.device:
    """Join the job that the environment describes, or be a job of one, and return this rank's device.

    `timeout` bounds the wait for the other ranks, now and in every collective.
    """
    limit, joined = job.seconds(timeout), job.current_or_none()
    kind = joined.device.kind if joined and device == "auto" else hardware.choose_device(device)
    start(kind, joined.placement if joined and joined.world.size > 1 else placement.from_environment(), limit)
    backend.install()
    return xla.device()


def _run_rank(function: Callable[..., R], args: Sequence[Any], kind: str, timeout: float) -> R:
    init(kind, timeout)
    result = function(job.current().placement.rank, *args)
    reads.check_values()
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), result)


def launch(
    fn: Callable[..., R],
    args: Sequence[Any] = (),
    device: str = "auto",
    devices: int | None = None,
    timeout: float | timedelta = 1800,
) -> list[R]:
    """Call `fn(rank, *args)` in `devices` new processes that have joined one job, and return their results.

    Under torchrun or SLURM the processes exist already: this one calls `fn`, and returns just its own result.
    """
    kind, limit = hardware.choose_device(device), job.seconds(timeout)
    if devices is not None and (isinstance(devices, bool) or not isinstance(devices, int) or devices < 1):
        raise DDPXError(f"devices={devices!r} is not a positive whole number.")
    run = functools.partial(_run_rank, fn, args, kind, limit)
    given = placement.from_environment()
    if given != Placement():
        if devices not in (None, given.local_world_size):
            raise DDPXError(
                f"devices={devices}, but the launcher started {given.local_world_size} on this host."
            )
        return [run()]
    count = devices or hardware.device_count(kind)
    if kind != "cpu" and count > hardware.device_count(kind):
        raise DDPXError(f"devices={count}, but this host has {hardware.device_count(kind)} of kind {kind}.")
    return spawn(run, [place.as_environment() for place in placement.on_this_host(count)])


def compile(step: Callable[P, R], replay: bool = False, strict: bool = False) -> Callable[P, R]:
    """Make each call of `step` one graph, and explain every compile after the first.

    With `replay`, calls that are known to trace the same graph run it without tracing.
    With `strict`, a further compile, a cut in the graph or a fallback to the CPU raises `DDPXError`.
    """
    if not callable(step):
        raise DDPXError(f"ddpx.compile takes a function, not {step!r}.")
    parameters = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step)
    name = f"step `{getattr(step, '__name__', type(step).__name__)}`"
    numbers = itertools.count()

    @functools.cache
    def runner() -> StepRunner:
        # Not before the first call: a decorator runs before `ddpx.init()` does.
        if job.current_or_none() is None:
            init()
        joined = job.current()
        journal = Journal(strict=strict, speaks=joined.placement.rank == 0)
        return StepRunner(
            name=name, device=joined.device, journal=journal, roots={"step": step}, replay=replay
        )

    @functools.wraps(step, updated=())
    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments = parameters.bind(*args, **kwargs).arguments
        return runner().run(
            Call(function=lambda: step(*args, **kwargs), arguments=arguments, number=next(numbers))
        )

    return compiled


def shard_optimizer(
    optimizer: torch.optim.Optimizer, model: DistributedDataParallel, group_size: int | None = None
) -> None:
    """Turn ZeRO on: each rank keeps its share of `optimizer`'s state, and updates its share of `model`.

    With `group_size`, state is split within groups of that many neighbouring ranks and repeated across them.
    """
    if not isinstance(model, DistributedDataParallel):
        raise DDPXError("shard_optimizer needs a model wrapped in ddpx.DistributedDataParallel.")
    optimizers.shard(optimizer, model._reducer, group_size)
