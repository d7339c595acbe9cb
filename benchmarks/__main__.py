"""Compare ddpx with its peers on this machine's CPU. docs/performance.md gives the method."""

import argparse
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.contenders import CONTENDERS, LOG_EVERY
from benchmarks.porting import CASES
from benchmarks.runner import Run, measure
from benchmarks.workloads import ALL, HOST_BOUND, STACKS, WORKLOADS

_WARM_UP_STEPS = 10
_TABLES: dict[str, Callable[..., str]] = {
    "speed": report.speed,
    "growth": report.growth,
    "scaling": report.scaling,
    "porting": report.porting,
    "host": report.host_bound,
    "sharding": report.sharding,
}
_FOR_THE_MANUAL: dict[str, Callable[..., str]] = {
    "speed": report.expectations,
    "growth": partial(report.growth, is_judged=False),
    "scaling": partial(report.scaling, is_judged=False),
    "porting": report.porting,
    "host": report.host_bound,
    "sharding": report.sharding,
}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    usual = [name for name, contender in CONTENDERS.items() if contender.by_default]
    add = parser.add_argument
    add("mode", nargs="?", choices=_TABLES, default="speed", help="growth and scaling run ddpx-replay only")
    add("--workloads", nargs="+", choices=[*WORKLOADS, *CASES], help="default: all, or mlp for growth")
    add("--contenders", nargs="+", choices=CONTENDERS, default=usual)
    add("--replicas", nargs="+", type=int, choices=(1, 2), help="default: both, or 1 for scaling")
    add("--repeats", type=int, help="default: 1 for growth and scaling, else 3")
    add("--steps", type=int, help="steps to time, after the warm-up")
    add("--json", type=Path, help="where to write every run (default: outputs/benchmark-MODE.json)")
    add("--markdown", type=Path, help="a page whose marked section for this mode gets a summary")
    options = parser.parse_args(arguments)
    for name in ("repeats", "steps"):
        if getattr(options, name) is not None and getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if options.steps and options.steps % LOG_EVERY:
        parser.error(f"--steps={options.steps} is no multiple of the logging interval, {LOG_EVERY}")
    if options.markdown and not (
        options.markdown.is_file() and _section(options.mode).search(options.markdown.read_text())
    ):
        parser.error(f"{options.markdown} has no lines <!-- {options.mode} --> and <!-- /{options.mode} -->")
    if strangers := [
        name for name in options.workloads or () if (name in CASES) != (options.mode == "porting")
    ]:
        parser.error(f"{strangers[0]} is no workload of {options.mode}")
    is_chosen = options.workloads or options.replicas or options.contenders != usual
    if options.mode in ("host", "sharding") and is_chosen:
        parser.error(f"{options.mode} takes no --workloads, --replicas or --contenders")
    if options.mode == "porting" and (options.steps or options.replicas or options.contenders != usual):
        parser.error("porting takes no --steps, --replicas or --contenders")
    if not any(_runs(options)):
        parser.error("none of these contenders runs on that many replicas")
    return options


def _section(mode: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {mode} -->\n).*(?=<!-- /{mode} -->)", re.DOTALL)


def _runs(options: argparse.Namespace) -> Iterator[Run]:
    """Every contender runs once before any runs again, so that a drift in the machine's speed hits all."""
    if options.mode == "porting":
        for _, name in itertools.product(range(options.repeats or 3), options.workloads or CASES):
            for each in ("ddp", "ddpx"):
                yield Run(workload=name, contender=each, replicas=1, warm_up_steps=0, steps=CASES[name].steps)
        return
    if options.mode == "sharding":
        steps = _WARM_UP_STEPS + (options.steps or ALL["llama-34m"].timed_steps)
        for _, name in itertools.product(
            range(options.repeats or 3), ("fsdp2", "ddpx-fsdp", "ddpx-fsdp-eager")
        ):
            yield Run(
                workload="llama-34m", contender=name, replicas=2, warm_up_steps=_WARM_UP_STEPS, steps=steps
            )
        for name, count in (("ddpx-replay", 2), ("ddpx-fsdp", 4)):
            yield Run(workload="llama-438m", contender=name, replicas=count, warm_up_steps=3, steps=4)
        return
    workloads, contenders, replicas, warm_up = options.workloads, ["ddpx-replay"], [1, 2], _WARM_UP_STEPS
    if options.mode == "speed":
        workloads, contenders = workloads or WORKLOADS, options.contenders
    elif options.mode == "growth":
        workloads, warm_up = workloads or ["mlp"], 500
    else:
        workloads, replicas = HOST_BOUND if options.mode == "host" else STACKS, [1]
    for repeat in range(options.repeats or (3 if options.mode in ("speed", "host") else 1)):
        for workload in workloads:
            timed = 4500 if options.mode == "growth" else ALL[workload].timed_steps
            if options.mode == "host":
                contenders = ["ddpx-replay", report.peer_of(workload)]
            for count in options.replicas or replicas:
                for name in reversed(contenders) if repeat % 2 else contenders:
                    if count in CONTENDERS[name].replicas:
                        steps = warm_up + (options.steps or timed)
                        yield Run(
                            workload=workload,
                            contender=name,
                            replicas=count,
                            warm_up_steps=warm_up,
                            steps=steps,
                        )


def _conditions(arguments: Sequence[str]) -> dict[str, Any]:
    places = argparse.ArgumentParser()  # Where the results go is no condition of the run.
    places.add_argument("--json")
    places.add_argument("--markdown")
    return {
        "command": shlex.join(["scripts/bench", *places.parse_known_args(arguments)[1]]),
        "cpu": re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0],
        "cores": len(os.sched_getaffinity(0)),
        "versions": ", ".join(f"{name} {version(name)}" for name in ("torch", "torch_xla", "lightning")),
    }


def main(arguments: Sequence[str]) -> int:
    options, conditions = _parse(arguments), _conditions(arguments)
    path = options.json or Path("outputs", f"benchmark-{options.mode}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    runs, records, problems = list(_runs(options)), [], []
    for number, run in enumerate(runs, start=1):
        try:
            record = measure(run)
        except RuntimeError as error:
            problems.append(str(error))
            continue
        records.append(record)
        path.write_text(json.dumps(conditions | {"runs": records}, indent=1))
        label = f"[{number}/{len(runs)}] {run.workload}, {run.contender} on {run.replicas}"
        print(f"{label}: {record['step_ms']:.1f} ms", file=sys.stderr)
    complete = not problems
    problems += report.disagreements(records)
    if complete or (records and options.mode not in ("scaling", "sharding")):
        heading = "`{command}` on {cores} cores ({cpu}), with {versions}.".format(**conditions)
        print(f"{heading}\n\n{_TABLES[options.mode](records)}\n")
        if options.markdown and not problems:
            page, text = (
                options.markdown.read_text(),
                f"{heading}\n\n{_FOR_THE_MANUAL[options.mode](records)}\n",
            )
            options.markdown.write_text(_section(options.mode).sub(lambda _: text, page))
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
