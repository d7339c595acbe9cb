"""Compare ddpx with its peers on this machine's CPU. docs/reference/benchmark.md gives the method."""

import argparse
import itertools
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import images, jobs, kernels, native_report, peak, picture, report, speed_report
from benchmarks.contenders import CONTENDERS
from benchmarks.porting import CASES
from benchmarks.runner import Record, Run, compare, measure
from benchmarks.workloads import ALL, FULL_SIZE, HOST_BOUND, STACKS, WORKLOADS

_WARM_UP_STEPS = 10
_OURS = "ddpx-replay"
_USUAL = [name for name, contender in CONTENDERS.items() if contender.by_default]
_TABLES: dict[str, Callable[..., str]] = {
    "speed": speed_report.judged,
    "native": native_report.native,
    "growth": report.growth,
    "scaling": report.scaling,
    "jobs": jobs.table,
    "porting": jobs.table,
    "host": report.host_bound,
    "sharding": report.sharding,
    "images": report.images,
    "kernels": report.kernels,
}
_FOR_THE_MANUAL: dict[str, Callable[..., str]] = {
    "speed": speed_report.expectations,
    "native": partial(native_report.native, is_judged=False),
    "growth": partial(report.growth, is_judged=False),
    "scaling": partial(report.scaling, is_judged=False),
    "jobs": partial(jobs.table, is_judged=False),
    "porting": partial(jobs.table, is_judged=False),
    "host": report.host_bound,
    "sharding": report.sharding,
    "images": report.images,
    "kernels": report.kernels,
}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("mode", nargs="?", choices=_TABLES, default="speed", help="growth and scaling run ddpx-replay only")
    add("--device", choices=["cpu"], help="for a GPU, see scripts/bench --device gpu --help")
    add(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, *HOST_BOUND, *CASES, *jobs.NAMES],
        help="default: all, or mlp for growth",
    )
    add("--contenders", nargs="+", choices=CONTENDERS, default=_USUAL)
    add("--replicas", nargs="+", type=int, choices=(1, 2), help="default: both, or 1 for scaling")
    add("--repeats", type=int, help="for growth and scaling (default: 1), and jobs and porting (3)")
    add("--turns", type=int, help="for the others: the most that a pair may take. Default: 60")
    add("--steps", type=int, help="steps to time in a run, or in a turn")
    add("--json", type=Path, help="where to write every run (default: outputs/benchmark-MODE.json)")
    add("--markdown", type=Path, help="a page whose marked section for this mode gets a summary")
    options = parser.parse_args(arguments)
    for name, least in {"repeats": 1, "turns": 2, "steps": 1}.items():
        if getattr(options, name) is not None and getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    unused = (
        "repeats" if options.mode in ("speed", "native", "host", "sharding", "images", "kernels") else "turns"
    )
    if getattr(options, unused):
        parser.error(f"{options.mode} takes no --{unused}")
    if options.markdown and not (
        options.markdown.is_file() and picture.section(options.mode).search(options.markdown.read_text())
    ):
        parser.error(f"{options.markdown} has no lines <!-- {options.mode} --> and <!-- /{options.mode} -->")
    own = {"porting": CASES, "jobs": jobs.NAMES}.get(options.mode, ALL)
    if strangers := [name for name in options.workloads or () if name not in own]:
        parser.error(f"{strangers[0]} is no workload of {options.mode}")
    is_chosen = options.workloads or options.replicas or options.contenders != _USUAL
    if options.mode in ("host", "sharding", "images", "kernels") and is_chosen:
        parser.error(f"{options.mode} takes no --workloads, --replicas or --contenders")
    if options.mode == "native" and options.replicas:
        parser.error("native takes no --replicas")
    if options.mode in ("images", "kernels") and options.steps:
        parser.error(f"{options.mode} takes no --steps")
    is_sized = options.steps or options.replicas or options.contenders != _USUAL
    if options.mode in ("porting", "jobs") and is_sized:
        parser.error(f"{options.mode} takes no --steps, --replicas or --contenders")
    return options


def _groups(options: argparse.Namespace) -> Iterator[list[Run]]:
    """In a group of several runs, each of the others takes turns with the first."""

    def group(workload: str, names: Sequence[str], replicas: int, warm_up: int = _WARM_UP_STEPS) -> list[Run]:
        steps = options.steps or (4500 if options.mode == "growth" else ALL[workload].timed_steps)
        return [
            Run(workload=workload, contender=name, replicas=replicas, warm_up_steps=warm_up, steps=steps)
            for name in dict.fromkeys(names)
            if replicas in CONTENDERS[name].replicas
            and (CONTENDERS[name].mixes_precisions or ALL[workload].precision == "32-true")
        ]

    counts = options.replicas or ([1] if options.mode == "scaling" else [1, 2])
    if options.mode == "porting":
        for _, name in itertools.product(range(options.repeats or 3), options.workloads or CASES):
            with tempfile.TemporaryDirectory() as cache:
                whole = partial(Run, workload=name, replicas=1, warm_up_steps=0, steps=1, compile_cache=cache)
                yield from ([whole(contender=each)] for each in jobs.RUNS)
    elif options.mode == "sharding":
        yield group("llama-34m", ["fsdp2", "ddpx-fsdp", "ddpx-fsdp-eager"], 2)
        for name, count in ((_OURS, 2), ("ddpx-fsdp", 4)):
            yield [Run(workload="llama-438m", contender=name, replicas=count, warm_up_steps=3, steps=1)]
    elif options.mode == "host":
        yield from (group(name, [_OURS, report.peer_of(name)], 1) for name in HOST_BOUND)
    elif options.mode == "native":
        for name in options.workloads or [*HOST_BOUND, *FULL_SIZE]:
            first, *others = native_report.contenders_for(name)
            chosen = [each for each in others if each in options.contenders or options.contenders == _USUAL]
            yield group(name, [first, *chosen], 1 if name in HOST_BOUND else 2)
    elif options.mode == "speed":
        for name, count in itertools.product(options.workloads or WORKLOADS, counts):
            yield group(name, [_OURS, *options.contenders], count)
    else:
        is_growth = options.mode == "growth"
        names = (options.workloads or ["mlp"]) if is_growth else STACKS
        for _, name, count in itertools.product(range(options.repeats or 1), names, counts):
            yield group(name, [_OURS], count, 500 if is_growth else _WARM_UP_STEPS)


def _results(options: argparse.Namespace) -> Iterator[Record | RuntimeError]:
    if options.mode in ("images", "kernels"):
        yield from (images if options.mode == "images" else kernels).measure(options.turns or 60)
        return
    if options.mode == "jobs":
        yield from jobs.measure(options.workloads or jobs.NAMES, options.repeats or 3)
        return
    for first, *others in _groups(options):
        try:
            if others or options.mode == "speed":
                yield from compare(first, others, options.turns or 60)
            else:
                yield measure(first)
        except RuntimeError as error:
            yield error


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


def write_section(page: Path, mode: str, text: str) -> None:
    """A page that shows the picture gets that anew, too."""
    page.write_text(whole := picture.section(mode).sub(lambda _: text, page.read_text()))
    if f"({picture.FILE})" in whole:
        picture.draw(page)


def main(arguments: Sequence[str]) -> int:
    options, conditions = _parse(arguments), _conditions(arguments)
    path = options.json or Path("outputs", f"benchmark-{options.mode}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    records, problems = [], []
    for record in _results(options):
        if isinstance(record, RuntimeError):
            problems.append(str(record))
            continue
        if options.mode == "speed":
            record["share_of_peak"] = peak.share_of_peak(
                record["workload"], record["replicas"], record["step_ms"]
            )
        records.append(record)
        path.write_text(json.dumps(conditions | {"runs": records}, indent=1))
        if "step_ms" in record:
            print("{workload}, {contender} on {replicas}: {step_ms:.1f} ms".format(**record), file=sys.stderr)
    complete = not problems
    problems += report.disagreements([record for record in records if "losses" in record])
    if complete or (records and options.mode not in ("scaling", "sharding")):
        heading = "`{command}` on {cores} cores ({cpu}), with {versions}.".format(**conditions)
        print(f"{heading}\n\n{_TABLES[options.mode](records)}\n")
        if options.markdown and not problems:
            summary = _FOR_THE_MANUAL[options.mode](records)
            write_section(options.markdown, options.mode, f"{heading}\n\n{summary}\n")
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
