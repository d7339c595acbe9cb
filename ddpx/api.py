"""ddpx for a loop of your own."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch

from ddpx import trace
from ddpx.backend import Backend, Call, ReplayOption, Step
from ddpx.backends import registry
from ddpx.collectives import job, process_group
from ddpx.collectives.group import Group
from ddpx.compile_stats import CompileStats
from ddpx.errors import DDPXError
from ddpx.host import hardware, processes, watchdog
from ddpx.host.spawn import spawn
from ddpx.libraries import generation, torch_cuda
from ddpx.log import log
from ddpx.membership import identity
from ddpx.membership.identity import RankInfo
from ddpx.parallel import batch_norm
from ddpx.parallel.options import seconds
from ddpx.patches import Changes

__replay_scope__ = "trusted"

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(eq=False)
class _Run:
    backend: Backend
    everyone: Group
    # The strategy's options, which hold for every compiled step of the run.
    replay: ReplayOption
    strict: bool
    compile: bool


# The runs that have not ended, oldest first. That of `init` ends only at the next `init` of its back end.
_runs: list[_Run] = []
_run_of_init: dict[str, Changes] = {}


def start(run: Changes, backend: Backend, rank_info: RankInfo, /, timeout: float, **options: Any) -> job.Job:
    """Join the job and make ready to train until `run` is closed, for `init` and for Lightning alike."""
    processes.follow_parent(rank_info.rank)
    was_joined = job.current_or_none()
    joined = job.join(backend, backend.locate(rank_info), timeout)
    if options.get("backend") == "auto" and joined.backend.name == "native" and joined.rank_info.rank == 0:
        log.info(f"ddpx is using its native back end, since {registry.why_not_xla(joined.backend.kind)}.")
    watchdog.introduce(joined.rank_info.rank, timeout)
    if joined.rank_info.world_size > 1:
        run.enter_context(watchdog.watching())
    is_alone_in_larger_job = rank_info.world_size == 1 and joined is was_joined
    everyone = joined.group([joined.rank_info.rank]) if is_alone_in_larger_job else joined.world
    switches = (options.get(name, False) for name in ("strict", "compile"))
    _runs.append(_Run(joined.backend, everyone, options.get("replay", "auto"), *switches))
    run.callback(_end_run, _runs[-1])
    joined.backend.prepare_run(run, joined.rank_info, **options)
    if not torch.cuda.is_available():
        run.enter_context(torch_cuda.naming_the_line.applied())
    run.enter_context(generation.in_step.applied())
    run.enter_context(batch_norm.on_any_device.applied(lambda: _runs[-1].everyone))
    process_group.make_default(run)
    return joined


def start_for_good(backend: Backend, rank_info: RankInfo, /, **options: Any) -> job.Job:
    """A run that nothing ends but the next such run of its back end."""
    with Changes() as run:
        joined = start(run, backend, rank_info, **options)
        _run_of_init.pop(backend.name, Changes()).close()
        _run_of_init[backend.name] = run.pop_all()
    return joined


def _running() -> Backend | None:
    return _runs[-1].backend if _runs else None


def _end_run(run: _Run) -> None:
    _runs.remove(run)
    if (earlier := _running()) in job.current().transports and earlier is not None:
        job.current().use(earlier)


def init(
    device: str = "auto",
    timeout: float | timedelta = 1800,
    *,
    backend: str | None = None,
    compile: bool = False,
) -> torch.device:
    """Join the job that the environment describes, or be a job of one, and return this rank's device.

    `timeout` bounds the wait for the other ranks, now and in every collective. `backend` and `compile` are
    as in `DDPXStrategy`. The default is the back end that is running, and otherwise "auto".
    """
    limit, joined = seconds(timeout), job.current_or_none()
    name = backend if backend is not None else getattr(_running(), "name", "auto")
    kinds = [each.kind for each in joined.transports if each.name == name] if joined else []
    chosen, kind = (name, kinds[-1]) if kinds and device == "auto" else registry.choose(name, device)
    registry.check(chosen, options := {"backend": name, "compile": compile})
    rank_info = (
        joined.rank_info if joined and joined.rank_info.world_size > 1 else identity.from_environment()
    )
    return start_for_good(registry.create(chosen, kind), rank_info, timeout=limit, **options).backend.device


def _run_rank(
    function: Callable[..., R], args: Sequence[Any], kind: str, timeout: float, **options: Any
) -> R:
    init(kind, timeout, **options)
    result = function(job.current().rank_info.rank, *args)
    job.current().backend.wait()
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), result)


def launch(
    fn: Callable[..., R],
    args: Sequence[Any] = (),
    device: str = "auto",
    devices: int | None = None,
    timeout: float | timedelta = 1800,
    *,
    backend: str = "auto",
    compile: bool = False,
) -> list[R]:
    """Call `fn(rank, *args)` in `devices` new processes that have joined one job, and return their results.

    Under torchrun or SLURM the processes exist already: this one calls `fn`, and returns just its own result.
    """
    (chosen, kind), limit = registry.choose(backend, device), seconds(timeout)
    registry.check(chosen, {"compile": compile})
    if devices is not None and (isinstance(devices, bool) or not isinstance(devices, int) or devices < 1):
        raise DDPXError(f"devices={devices!r} is not a positive whole number.")
    run = functools.partial(_run_rank, fn, args, kind, limit, backend=backend, compile=compile)
    given = identity.from_environment()
    if given != RankInfo():
        if devices not in (None, given.local_world_size):
            raise DDPXError(
                f"devices={devices}, but the launcher started {given.local_world_size} on this host."
            )
        return [run()]
    count = devices or hardware.device_count(kind)
    if not hardware.has_room(kind, count, were_launched=False):
        raise DDPXError(f"devices={count}, but this host has {hardware.device_count(kind)} of kind {kind}.")
    return spawn(run, [rank_info.as_environment() for rank_info in identity.on_this_host(count)])


def compile(step: Callable[P, R], replay: ReplayOption = "auto", strict: bool = False) -> Callable[P, R]:
    """Make each call of `step` one graph, and explain every compile after the first.

    A call that is known to do what an earlier one did is not traced, unless `replay` is False.
    With `strict`, a further compile, a graph break or a fallback to the CPU raises `DDPXError`. On the native
    back end, so does a step that keeps running eagerly.
    A strategy's `replay=False` and `strict=True` hold here too.
    The eager back end calls `step` as it is, and refuses `replay=True` and `strict`.
    """
    if not callable(step):
        raise DDPXError(f"ddpx.compile takes a function, not {step!r}.")
    compiled_step = _CompiledStep(step, replay, strict)

    @functools.wraps(step, updated=())  # A function, so that it binds as a method does.
    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        return compiled_step.run(args, kwargs)

    return compiled


class _CompiledStep:
    def __init__(self, step: Callable[..., Any], replay: ReplayOption, strict: bool) -> None:
        self._step, self._replay, self._strict, self._numbers = step, replay, strict, itertools.count()
        parameters = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).parameters
        self._positional = [
            name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
        self._runners: dict[tuple[Backend, bool, bool, bool], Callable[[Call], Any]] = {}

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not _runs:  # Not before the first call: a decorator runs before `ddpx.init()` does.
            joined = job.current_or_none()
            options: Any = {"timeout": joined.timeout, "backend": joined.backend.name} if joined else {}
            init(**options)
        names = [each for each in self._positional[: len(args)] if each not in kwargs]
        names += [f"args[{index}]" for index in range(len(args) - len(names))]
        call = Call(
            function=functools.partial(self._call_step, names, list(kwargs)),
            arguments=dict(zip(names, args, strict=True)) | kwargs,
            form=len(args),
            number=next(self._numbers),
        )
        with watchdog.watching():
            return self._runner(job.current().backend, _runs[-1])(call)

    def _call_step(self, names: list[str], keywords: list[str], given: Mapping[str, Any]) -> Any:
        return trace.call(
            self._step, *(given[each] for each in names), **{key: given[key] for key in keywords}
        )

    def _runner(self, backend: Backend, run: _Run) -> Callable[[Call], Any]:
        if (key := (backend, bool(run.replay), run.strict, run.compile)) not in self._runners:
            registry.check(backend.name, {"replay": self._replay, "strict": self._strict})
            step = Step(
                name=f"step `{getattr(self._step, '__name__', type(self._step).__name__)}`",
                stats=CompileStats(
                    strict=self._strict or run.strict, is_rank_zero=job.current().rank_info.rank == 0
                ),
                roots={"step": self._step},
                replay=bool(run.replay) and self._replay,
                compile=run.compile,
            )
            self._runners[key] = backend.runner(step)
        return self._runners[key]
