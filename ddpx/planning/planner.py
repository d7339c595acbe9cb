"""Make a plan in two fresh processes: XLA's runtime and libtpu each start once, and either may abort."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ddpx.backends import registry
from ddpx.backends.xla.planning import compiler
from ddpx.backends.xla.runtime import cuda_plugin, stand_in
from ddpx.errors import DDPXError
from ddpx.host import hardware
from ddpx.host.spawn import spawn
from ddpx.planning import advice, hlo
from ddpx.planning.advice import Job
from ddpx.planning.report import Memory, Plan, TracedStep
from ddpx.planning.targets import Target

_NOTICE_SECONDS = 20
_ERROR_LINES = 12
# Even on a TPU host, a plan leaves the chips alone.
_TRACING_ENVIRONMENT = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}


def make_plan(job: Job, target: Target) -> Plan:
    """If the job does not fit, smaller forms of it are planned too."""
    if job.strategy.get("backend") in ("native", "eager"):
        raise DDPXError(
            f"The {job.strategy['backend']} back end has no XLA graph to plan. Use the XLA back end."
        )
    registry.check("xla")
    _require_compiler(target)
    plan = _plan(job, target)
    return advice.with_advice(plan, job, functools.partial(_plan, target=target))


def export_steps(folder: Path) -> None:
    registry.check("xla")
    if folder.is_file() or (any(folder.glob("*")) and not (folder / "steps.json").exists()):
        raise DDPXError(f"{folder} holds something else. Name a new folder, or an earlier export.")
    with _progress("Tracing the steps"):
        _in_process(_TRACING_ENVIRONMENT, _export, folder)


def _export(folder: Path) -> None:
    from ddpx.planning import jax_bundle

    jax_bundle.write(folder)


def _plan(job: Job, target: Target) -> Plan:
    with _progress(f"Tracing the step as rank 0 of {target.chips}"):
        step = _in_process(_TRACING_ENVIRONMENT, _trace, job, target)
    return compile_step(step, target)


def compile_step(step: TracedStep, target: Target) -> Plan:
    plan = Plan(
        target=target.name,
        chip=target.chip.name,
        chips=target.chips,
        usable_bytes=int(target.chip.usable_gib * 2**30),
        parameters=step.parameters,
        graphs=len(step.graphs),
        cuts=step.cuts,
        fallbacks=step.fallbacks,
    )
    environment = compiler.environment(target.chip.platform, target.chip.generation)
    try:
        with _progress(f"Compiling for {target.name}"):
            results = _in_process(environment, _compile, step.graphs, target)
    except DDPXError as error:
        return dataclasses.replace(plan, error=str(error))
    pairs = list(zip(step.graphs, results, strict=True))
    return dataclasses.replace(
        plan,
        memory=max((Memory.of(*pair) for pair in pairs), key=lambda memory: memory.peak),
        flops=sum(graph.repeats * result.flops for graph, result in pairs),
        traced_collectives=hlo.collectives([(r.traced_text, g.repeats) for g, r in pairs], target.chips),
        compiled_collectives=hlo.collectives([(r.text, g.repeats) for g, r in pairs], target.chips),
        overlapped_gathers=hlo.overlapped_share([result.text for result in results]),
        compile_cpu_seconds=round(sum(result.cpu_seconds for result in results), 1),
    )


def _require_compiler(target: Target) -> None:
    if target.chip.platform == "tpu" and not hardware.has_libtpu():
        raise DDPXError(
            f"A plan for {target.chip.name} needs its compiler, libtpu. In the ddpx checkout run "
            "`pip install '.[plan,tpu]'`. Without libtpu, target=h100-8 can be planned."
        )
    has_plugin = stand_in.is_installed() if target.chip.platform == "tpu" else cuda_plugin.is_installed()
    if not has_plugin or importlib.util.find_spec("jax") is None:
        raise DDPXError(
            "A plan needs jax and XLA's plugins. In the ddpx checkout run `pip install '.[plan]'`."
        )


def _trace(*arguments: Any) -> TracedStep:
    from ddpx.planning.tracing import trace_step

    return trace_step(*arguments)


def _compile(graphs: list[compiler.Graph], target: Target) -> list[compiler.Compiled]:
    devices = compiler.absent_devices(
        target.chip.platform, target.chip.generation, target.shape, target.wraps
    )
    try:
        return [compiler.compile_for(devices, graph) for graph in graphs]
    except RuntimeError as error:
        raise DDPXError("\n".join(line[:400] for line in str(error).splitlines()[:_ERROR_LINES])) from None


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    os.dup2(2, 1)  # Standard output is the plan's alone.
    try:
        return function(*arguments)
    except DDPXError as error:
        return DDPXError(str(error))


def _in_process(environment: dict[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    (result,) = spawn(functools.partial(_call, function, *arguments), [environment])
    if isinstance(result, DDPXError):
        raise result
    return result


@contextlib.contextmanager
def _progress(activity: str) -> Iterator[None]:
    started, is_done = time.monotonic(), threading.Event()

    def tick() -> None:
        while not is_done.wait(_NOTICE_SECONDS):
            print(
                f"ddpx: {activity}: {time.monotonic() - started:.0f} s so far.", file=sys.stderr, flush=True
            )

    print(f"ddpx: {activity}.", file=sys.stderr, flush=True)
    threading.Thread(target=tick, name="ddpx-plan-clock", daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
