"""The speed benchmark's tables: for the manual, and against the project's targets."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.report import Record, loss_difference, number, table, verdict, with_margin

_OURS = "ddpx-replay"
_SMALL = ("mlp", "transformer", "resnet18")
_XLA, _NATIVE = ("lightning-xla",), ("ddp", "ddp-tuned", "ddp-compile")
_COLUMNS = {
    "step_ms": "Step, ms",
    "host_ms": "Host, ms a step",
    "usual_host_ms": "Host, ms in the median step",
    "warm_up_s": "To step 10, s",
    "compiles": "Compiles",
    "peak_mb": "Peak memory, MB",
}


@dataclass(frozen=True)
class Target:
    """A bound on `ours ÷ theirs`, where `theirs` is the best of the contenders that it names and that ran.

    A bound on speed is a floor, and any other a ceiling. Three bounds are those of the small workloads.
    """

    title: str
    measure: str
    replicas: int
    theirs: tuple[str, ...]
    bound: float | tuple[float, float, float]
    ours: str = _OURS
    over: Literal["each", "mean"] = "each"

    def ratio(self, workload: str, records: Sequence[Record]) -> float | None:
        runs = {
            each["contender"]: each["relative" if self.measure == "speed" else self.measure]
            for each in records
            if (each["workload"], each["replicas"]) == (workload, self.replicas)
        }
        best = min((runs[name] for name in self.theirs if name in runs), default=None)
        if best is None or self.ours not in runs:
            return None
        return best / runs[self.ours] if self.measure == "speed" else runs[self.ours] / best

    def judge(self, ratio: float, bound: float) -> str:
        sign, is_met = ("≥", ratio >= bound) if self.measure == "speed" else ("≤", ratio <= bound)
        return f"{ratio:.2f} ({sign} {bound}) {verdict(is_met)}"


TARGETS = (
    Target("Steps a second ÷ `ddp`", "speed", 2, ("ddp",), 1.0),
    Target("Steps a second ÷ the best native contender", "speed", 2, _NATIVE, 1.15, over="mean"),
    Target("Steps a second ÷ the best native contender", "speed", 1, _NATIVE, 1.0, over="mean"),
    Target("Steps a second ÷ `lightning-xla`", "speed", 1, _XLA, 3, over="mean"),
    Target("Peak memory ÷ `ddp`", "peak_mb", 2, ("ddp",), 1.25),
    Target("Peak memory ÷ `ddp`", "peak_mb", 1, ("ddp",), 1.25),
    Target("Host time ÷ `lightning-xla`", "host_ms", 1, _XLA, (0.2, 0.05, 0.1)),
    Target("The same, in the median step", "usual_host_ms", 1, _XLA, (0.2, 0.05, 0.1)),
    Target("Time to step 10 ÷ `lightning-xla`", "warm_up_s", 1, _XLA, (0.6, 0.6, 0.5)),
    Target("Traced: steps a second ÷ `lightning-xla`", "speed", 1, _XLA, 1, "ddpx-traced"),
    Target("ZeRO: steps a second ÷ unsharded", "speed", 2, (_OURS,), 0.91, "ddpx-zero"),
    Target("Eager: steps a second ÷ `ddp`", "speed", 1, ("ddp",), 0.97, "ddpx-eager"),
    Target("Eager: steps a second ÷ `ddp`", "speed", 2, ("ddp",), 0.97, "ddpx-eager"),
)


def _distinct(records: Sequence[Record], *keys: str) -> list[tuple]:
    return list(dict.fromkeys(tuple(record[key] for key in keys) for record in records))


def _target_row(target: Target, workloads: Sequence[str], records: Sequence[Record]) -> list[object]:
    ratios = {name: ratio for name in workloads if (ratio := target.ratio(name, records)) is not None}
    if isinstance(target.bound, tuple):
        bounds = dict(zip(_SMALL, target.bound, strict=True))
    else:
        bounds = dict.fromkeys(workloads if target.over == "each" else (), target.bound)
    cells = {
        name: target.judge(ratio, bounds[name]) if name in bounds else f"{ratio:.2f}"
        for name, ratio in ratios.items()
    }
    mean = ""
    if ratios and target.over == "mean" and not isinstance(target.bound, tuple):
        mean = target.judge(statistics.geometric_mean(ratios.values()), target.bound)
    return [target.title, target.replicas, *(cells.get(name, "not run") for name in workloads), mean]


def judged(records: Sequence[Record]) -> str:
    workloads = [name for (name,) in _distinct(records, "workload")]
    header = [f"`{_OURS}`, unless named", "Replicas", *workloads, "Geometric mean"]
    parts = ["### Targets", table(header, [_target_row(target, workloads, records) for target in TARGETS])]
    header = ["Contender", "Replicas", "Time ÷ ddpx's", "Turns", *_COLUMNS.values(), "Of peak", "Off by"]
    for name in workloads:
        rows = [
            [
                f"`{record['contender']}`",
                record["replicas"],
                *((with_margin(record), record["turns"]) if "turns" in record else ("", "")),
                *(number(record[measure]) for measure in _COLUMNS),
                f"{record['share_of_peak']:.0%}",
                f"{loss_difference(record, records):.0e}",
            ]
            for record in records
            if record["workload"] == name
        ]
        parts += [f"### {name}", table(header, rows)]
    return "\n\n".join(parts)


def expectations(records: Sequence[Record]) -> str:
    """For the manual, which has no use for our targets."""
    runs: dict[tuple, Record] = {
        (each["workload"], each["replicas"], each["contender"]): each for each in records
    }
    jobs = _distinct(records, "workload", "replicas")

    def cells(job: tuple, names: Sequence[str], show: Callable[[Record], str]) -> list[str]:
        return [show(runs[(*job, name)]) if (*job, name) in runs else "" for name in names]

    peers = [name for (name,) in _distinct(records, "contender") if name != _OURS]
    ratios = [[*job, *cells(job, peers, with_margin)] for job in jobs]
    measures: dict[str, Callable[[Record], str]] = {
        "Step, ms": lambda record: number(record["step_ms"]),
        "Share of the peak": lambda record: f"{record['share_of_peak']:.0%}",
        "To step 10, s": lambda record: number(record["warm_up_s"]),
        "Peak memory, MB": lambda record: number(record["peak_mb"]),
    }
    costs = [
        [*job, *(" / ".join(cells(job, (_OURS, "ddp"), show)) for show in measures.values())] for job in jobs
    ]
    return "\n\n".join(
        [
            "ddpx's steps a second at default settings, as a multiple of each peer's, with the 95% interval.",
            table(["Workload", "Replicas", *(f"`{name}`" for name in peers)], ratios),
            "Each cell gives ddpx, then `ddp`.",
            table(["Workload", "Replicas", *measures], costs),
        ]
    )
