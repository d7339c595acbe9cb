"""Turn the runs' measurements into Markdown tables, and judge them against the targets."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]

# Later than this, rounding differences have grown through training and say little about correctness.
_COMPARED_STEPS = ("10", "20")
_LOSS_TOLERANCE = 1e-3
_WORKLOADS = ("mlp", "transformer", "resnet18")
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
    """A bound on `ours ÷ theirs`, for each workload. `theirs` is the best of the contenders it names."""

    title: str
    measure: str
    replicas: int
    theirs: tuple[str, ...]
    bounds: tuple[float, float, float]
    ours: str = "ddpx-replay"
    as_speed: bool = False  # The ratio is turned over, and the bound is a floor.


_XLA, _EAGER = ("lightning-xla",), ("ddp", "ddp-compile")
TARGETS = (
    Target("Steps a second ÷ `lightning-xla`", "step_ms", 1, _XLA, (2.5, 1.6, 2.5), as_speed=True),
    Target("Steps a second ÷ `ddp`", "step_ms", 2, ("ddp",), (1.0, 0.85, 1.0), as_speed=True),
    Target("Host time ÷ `lightning-xla`", "host_ms", 1, _XLA, (0.2, 0.05, 0.1)),
    Target("The same, in the median step", "usual_host_ms", 1, _XLA, (0.2, 0.05, 0.1)),
    Target("Time to step 10 ÷ `lightning-xla`", "warm_up_s", 1, _XLA, (0.6, 0.6, 0.5)),
    Target("Peak memory ÷ `lightning-xla`", "peak_mb", 1, _XLA, (1.25, 1.25, 1.25)),
    Target("Traced: steps a second ÷ `lightning-xla`", "step_ms", 1, _XLA, (1, 1, 1), "ddpx-traced", True),
    Target("ZeRO: step time ÷ unsharded", "step_ms", 2, ("ddpx-replay",), (1.1, 1.1, 1.1), "ddpx-zero"),
    Target("Eager: steps a second ÷ `ddp`", "step_ms", 1, ("ddp",), (0.97, 0.97, 0.97), "ddpx-eager", True),
    Target("Eager: steps a second ÷ `ddp`", "step_ms", 2, ("ddp",), (0.97, 0.97, 0.97), "ddpx-eager", True),
    Target("Aim: steps a second ÷ the faster `ddp`", "step_ms", 1, _EAGER, (1.25, 1.25, 1.25), as_speed=True),
    Target("Aim: steps a second ÷ the faster `ddp`", "step_ms", 2, _EAGER, (1.25, 1.25, 1.25), as_speed=True),
)


# What the manual shows: one of ours, a peer, and the number of replicas.
_COMPARISONS = (
    ("ddpx-replay", "lightning-xla", 1),
    ("ddpx-traced", "lightning-xla", 1),
    ("ddpx-replay", "xla-loop", 1),
    *((ours, "ddp", count) for ours in ("ddpx-replay", "ddpx-traced", "ddpx-eager") for count in (1, 2)),
    ("ddpx-replay", "ddp-compile", 1),
    ("ddpx-zero", "ddpx-replay", 2),
)


def _values(records: Iterable[Record], measure: str, **wanted: Any) -> list[float]:
    return [record[measure] for record in records if wanted.items() <= record.items()]


def _median(records: Iterable[Record], measure: str, **wanted: Any) -> float | None:
    values = _values(records, measure, **wanted)
    return statistics.median(values) if values else None


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _with_spread(values: Sequence[float]) -> str:
    median, low, high = (_number(pick(values)) for pick in (statistics.median, min, max))
    return median if low == high else f"{median} ({low} to {high})"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _verdict(met: bool) -> str:
    return "pass" if met else "**miss**"


def loss_difference(record: Record, records: Sequence[Record]) -> float:
    """How far a run's losses are from those of eager `ddp`, or else of the first run, on the same job."""
    peers = [other for other in records if all(other[key] == record[key] for key in ("workload", "replicas"))]
    reference = next((other for other in peers if other["contender"] == "ddp"), peers[0])["losses"]
    steps = [step for step in _COMPARED_STEPS if int(step) <= record["steps"]]
    differences = [abs(record["losses"][step] / reference[step] - 1) for step in steps]
    return max((each if each == each else float("inf") for each in differences), default=0.0)


def disagreements(records: Sequence[Record]) -> list[str]:
    return [
        "{workload}, {contender} on {replicas}: losses are off by {:.1e}".format(off, **record)
        for record in records
        if (off := loss_difference(record, records)) > _LOSS_TOLERANCE
    ]


def _judge(target: Target, workload: str, records: Sequence[Record]) -> str:
    job = {"workload": workload, "replicas": target.replicas}
    ours = _median(records, target.measure, contender=target.ours, **job)
    theirs = [_median(records, target.measure, contender=name, **job) for name in target.theirs]
    if ours is None or None in theirs:
        return "not run"
    ratio, bound = ours / min(filter(None, theirs)), target.bounds[_WORKLOADS.index(workload)]
    if target.as_speed:
        return f"{1 / ratio:.2f} (≥ {bound}) {_verdict(1 / ratio >= bound)}"
    return f"{ratio:.2f} (≤ {bound}) {_verdict(ratio <= bound)}"


def _zero_saving(workload: str, records: Sequence[Record]) -> str:
    whole, sharded = (
        _median(records, "peak_mb", workload=workload, replicas=2, contender=name)
        for name in ("ddpx-replay", "ddpx-zero")
    )
    return "not run" if whole is None or sharded is None else f"{whole - sharded:.0f}"


def _workload_table(workload: str, records: Sequence[Record]) -> str:
    groups: dict[tuple[int, str], list[Record]] = {}
    for record in records:
        if record["workload"] == workload:
            groups.setdefault((record["replicas"], record["contender"]), []).append(record)
    rows = [
        [
            f"`{contender}`",
            replicas,
            len(group),
            *(_with_spread(_values(group, measure)) for measure in _COLUMNS),
            f"{group[0]['losses']['10']:.5f}",
            f"{max(loss_difference(record, records) for record in group):.0e}",
        ]
        for (replicas, contender), group in sorted(groups.items())
    ]
    return _table(["Contender", "Replicas", "Runs", *_COLUMNS.values(), "Loss at step 10", "Off by"], rows)


def speed(records: Sequence[Record]) -> str:
    workloads = [name for name in _WORKLOADS if _values(records, "step_ms", workload=name)]
    rows = [[t.title, t.replicas, *(_judge(t, name, records) for name in workloads)] for t in TARGETS]
    rows.append(
        ["ZeRO: peak memory saved on a replica, MB", 2, *(_zero_saving(n, records) for n in workloads)]
    )
    parts = ["### Targets", _table(["`ddpx-replay`, unless named", "Replicas", *workloads], rows)]
    for name in workloads:
        parts += [f"### {name}", _workload_table(name, records)]
    return "\n\n".join(parts)


def _speed_ratio(records: Sequence[Record], ours: str, peer: str, **job: Any) -> str:
    """Each run is set against the peer's run of the same round, which met the machine in the same state."""
    times = (_values(records, "step_ms", contender=name, **job) for name in (ours, peer))
    ratios = [theirs / own for own, theirs in zip(*times, strict=False)]
    return (
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else "not run"
    )


def expectations(records: Sequence[Record]) -> str:
    """For the manual, which has no use for our targets."""
    workloads = [name for name in _WORKLOADS if _values(records, "step_ms", workload=name)]
    ratios = [
        [
            f"`{ours}`",
            f"`{peer}`",
            count,
            *(_speed_ratio(records, ours, peer, workload=name, replicas=count) for name in workloads),
        ]
        for ours, peer, count in _COMPARISONS
    ]
    measures = {key: _COLUMNS[key] for key in ("step_ms", "host_ms", "warm_up_s", "peak_mb")}

    def cell(measure: str, contender: str) -> str:
        medians = (
            _median(records, measure, contender=contender, workload=name, replicas=1) for name in workloads
        )
        return ", ".join("not run" if value is None else _number(value) for value in medians)

    names = sorted({record["contender"] for record in records if record["replicas"] == 1})
    costs = [[f"`{name}`", *(cell(measure, name) for measure in measures)] for name in names]
    return "\n\n".join(
        [
            "Steps a second, as a multiple of the peer's: the median over the rounds, then their range.",
            _table(["ddpx", "Peer", "Replicas", *workloads], ratios),
            f"Medians on 1 replica. Each cell lists {', '.join(workloads)}.",
            _table(["Contender", *measures.values()], costs),
        ]
    )


def growth(records: Sequence[Record], is_judged: bool = True) -> str:
    rows = [
        [
            record["workload"],
            record["replicas"],
            f"{record['warm_up_steps']} to {record['steps']}",
            f"{record['growth_percent']:+.2f}%"
            + (f" (< 2%) {_verdict(record['growth_percent'] < 2)}" if is_judged else ""),
        ]
        for record in records
    ]
    return _table(["Workload", "Replicas", "Steps", "Resident memory"], rows)


def scaling(records: Sequence[Record], is_judged: bool = True) -> str:
    rows = []
    for measure, title in {
        "setup_s": "Setup, s",
        "host_ms": "Host, ms a step",
        "warm_up_s": "To step 10, s",
    }.items():
        few, many = (_values(records, measure, workload=name) for name in ("stack200", "stack2000"))
        ratio = statistics.median(many) / statistics.median(few)
        bound = 3 if measure == "host_ms" else 10
        judged = f" (≤ {bound}) {_verdict(ratio <= bound)}" if is_judged else ""
        rows.append([title, _with_spread(few), _with_spread(many), f"{ratio:.1f}{judged}"])
    return _table(["Parameter tensors", "200", "2,000", "Ratio"], rows)


def peer_of(host_bound: str) -> str:
    return "ddpx-traced" if host_bound.endswith("-timed") else "lightning-xla"


def host_bound(records: Sequence[Record]) -> str:
    rows = []
    for name in dict.fromkeys(record["workload"] for record in records):
        pair = "ddpx-replay", peer_of(name)
        if all(times := [_values(records, "step_ms", workload=name, contender=each) for each in pair]):
            ratio = _speed_ratio(records, *pair, workload=name)
            rows.append([f"`{name}`", f"`{pair[1]}`", *map(_with_spread, times), ratio])
    return _table(
        ["Workload", "Peer", "ddpx, ms a step", "Peer, ms a step", "Steps a second ÷ the peer's"], rows
    )


def porting(records: Sequence[Record]) -> str:
    """A whole `fit` counts as one step."""
    rows = []
    for name in dict.fromkeys(record["workload"] for record in records):
        theirs, ours = (
            _values(records, "step_ms", workload=name, contender=each) for each in ("ddp", "ddpx")
        )
        if ratios := [own / peer for own, peer in zip(ours, theirs, strict=False)]:
            seconds = (_number(statistics.median(times) / 1000) for times in (theirs, ours))
            compiles = _values(records, "compiles", workload=name, contender="ddpx")
            rows.append([f"`{name}`", *seconds, _with_spread(ratios), _with_spread(compiles)])
    return _table(["Workload", "`ddp`, s", "ddpx, s", "ddpx ÷ `ddp`", "All compiles"], rows)


def sharding(records: Sequence[Record]) -> str:
    theirs, rows = _values(records, "step_ms", contender="fsdp2"), []
    for name in ("ddpx-fsdp", "ddpx-fsdp-eager"):
        ours = _values(records, "step_ms", workload="llama-34m", contender=name)
        ratios = [own / peer for own, peer in zip(ours, theirs, strict=True)]
        cells = map(_with_spread, (ours, theirs, ratios))
        rows.append([f"Step, ms: `llama-34m`, `{name}` beside FSDP2, on 2 replicas", *cells])
    whole, sharded = _values(records, "peak_mb", workload="llama-438m")
    title = "Peak memory a process, MB: `llama-438m`, sharded on 4 replicas beside replicated on 2"
    rows.append([title, *map(_number, (sharded, whole, sharded / whole))])
    return _table(["", "Sharded by ddpx", "Peer", "Ratio"], rows)
