"""Turn the runs' measurements into Markdown tables. Those of the speed benchmark have their own file."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Record = dict[str, Any]

# Later than this, rounding differences have grown through training and say little about correctness.
_COMPARED_STEPS = ("10", "20")
_LOSS_TOLERANCE = 1e-3
BFLOAT16_TOLERANCE = 2**-6  # Two of its steps: it has 8 bits.


def _values(records: Iterable[Record], measure: str, **wanted: Any) -> list[float]:
    return [record[measure] for record in records if wanted.items() <= record.items()]


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def with_spread(values: Sequence[float]) -> str:
    median, low, high = (number(pick(values)) for pick in (statistics.median, min, max))
    return median if low == high else f"{median} ({low} to {high})"


def with_margin(record: Record) -> str:
    return f"{record['relative']:.2f} ±{record['margin']:.0%}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def verdict(met: bool) -> str:
    return "pass" if met else "**miss**"


def loss_difference(record: Record, records: Sequence[Record]) -> float:
    """How far a run's losses are from those of eager `ddp`, or else of the first run, on the same job."""
    peers = [other for other in records if all(other[key] == record[key] for key in ("workload", "replicas"))]
    reference = next((other for other in peers if other["contender"] == "ddp"), peers[0])["losses"]
    steps = [step for step in _COMPARED_STEPS if step in record["losses"] and step in reference]
    differences = [abs(record["losses"][step] / reference[step] - 1) for step in steps]
    return max((each if each == each else float("inf") for each in differences), default=0.0)


def disagreements(records: Sequence[Record]) -> list[str]:
    return [
        "{workload}, {contender} on {replicas}: losses are off by {:.1e}".format(off, **record)
        for record in records
        if (off := loss_difference(record, records))
        > (BFLOAT16_TOLERANCE if record["workload"].endswith("-bf16") else _LOSS_TOLERANCE)
    ]


def growth(records: Sequence[Record], is_judged: bool = True) -> str:
    rows = [
        [
            record["workload"],
            record["replicas"],
            f"{record['warm_up_steps']} to {record['warm_up_steps'] + record['steps']}",
            f"{record['growth_percent']:+.2f}%"
            + (f" (< 2%) {verdict(record['growth_percent'] < 2)}" if is_judged else ""),
        ]
        for record in records
    ]
    return table(["Workload", "Replicas", "Steps", "Resident memory"], rows)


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
        judged = f" (≤ {bound}) {verdict(ratio <= bound)}" if is_judged else ""
        rows.append([title, with_spread(few), with_spread(many), f"{ratio:.1f}{judged}"])
    return table(["Parameter tensors", "200", "2,000", "Ratio"], rows)


def peer_of(host_bound: str) -> str:
    return "ddpx-traced" if host_bound.endswith("-timed") else "lightning-xla"


def host_bound(records: Sequence[Record]) -> str:
    rows = []
    for peer in (record for record in records if "turns" in record):
        own = _values(records, "step_ms", workload=peer["workload"], contender="ddpx-replay")
        names = (f"`{peer[key]}`" for key in ("workload", "contender"))
        rows.append([*names, with_spread(own), number(peer["step_ms"]), with_margin(peer)])
    return table(
        ["Workload", "Peer", "ddpx, ms a step", "Peer, ms a step", "Steps a second ÷ the peer's"], rows
    )


def sharding(records: Sequence[Record]) -> str:
    theirs, rows = with_spread(_values(records, "step_ms", contender="fsdp2")), []
    for own in (record for record in records if "turns" in record):
        title = f"Step, ms: `llama-34m`, `{own['contender']}` beside FSDP2, on 2 replicas"
        rows.append([title, number(own["step_ms"]), theirs, with_margin(own)])
    whole, sharded = _values(records, "peak_mb", workload="llama-438m")
    title = "Peak memory a process, MB: `llama-438m`, sharded on 4 replicas beside replicated on 2"
    rows.append([title, *map(number, (sharded, whole, sharded / whole))])
    return table(["", "Sharded by ddpx", "Peer", "Ratio"], rows)


def images(records: Sequence[Record]) -> str:
    rows = [
        [
            "{} by {}".format(*each["size"]),
            each["split"],
            *map(number, (each["ours"], each["theirs"])),
            with_margin(each),
        ]
        for each in records
    ]
    return table(["JPEG", "Split", "ddpx, images a second", "torchvision's", "Ratio"], rows)


def kernels(records: Sequence[Record]) -> str:
    rows = [[each["operator"], with_margin(each), f"{each['compiling']:.1f}"] for each in records]
    return table(
        ["Kernel", "The graph's speed ÷ that without the kernel", "Its compile's speed, likewise"], rows
    )
