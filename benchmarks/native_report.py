"""The native back end's table. In each job, every contender takes turns with the first."""

import statistics
from collections.abc import Sequence

from benchmarks.report import Record, number, table, verdict

NATIVE, COMPILED = "ddpx-native", "ddpx-native-compile"


def contenders_for(workload: str) -> list[str]:
    if workload.endswith("-timed"):  # Its step is never captured.
        return ["ddpx-eager", NATIVE, COMPILED]
    return ["ddp", NATIVE, COMPILED, "ddp-compile"]


def _target(workload: str, contender: str) -> float | None:
    if contender not in (NATIVE, COMPILED):
        return None
    if workload.endswith("-timed"):
        return 0.97
    default, compiled = (1.0, 3.0) if workload.startswith("thin-") else (0.97, 1.1)
    return compiled if contender == COMPILED else default


def native(records: Sequence[Record], is_judged: bool = True) -> str:
    runs = {(each["workload"], each["contender"]): each for each in records}
    rows, against_compile = [], []
    for (workload, contender), run in runs.items():
        first = contenders_for(workload)[0]
        if contender == first or (peer := runs.get((workload, first))) is None:
            continue
        speed, target = 1 / run["relative"], _target(workload, contender) if is_judged else None
        judged = f" (≥ {target}) {verdict(speed >= target)}" if target else ""
        rows.append(
            [
                *(f"`{each}`" for each in (workload, contender, first)),
                run["replicas"],
                f"{speed:.2f} ±{run['margin']:.0%}{judged}",
                f"{number(run['peak_mb'])} / {number(peer['peak_mb'])}",
                f"{number(run['warm_up_s'])} / {number(peer['warm_up_s'])}",
            ]
        )
        if contender == COMPILED and run["replicas"] > 1 and (workload, "ddp-compile") in runs:
            against_compile.append(runs[workload, "ddp-compile"]["relative"] / run["relative"])
    header = ["Workload", "Contender", "Peer", "Replicas", "Steps a second ÷ the peer's"]
    parts = [table([*header, "Peak memory, MB: own / the peer's", "To step 10, s: likewise"], rows)]
    if against_compile:
        mean = statistics.geometric_mean(against_compile)
        judged = f" (≥ 1.1) {verdict(mean >= 1.1)}" if is_judged else ""
        parts.append(
            f"On 2 replicas, `{COMPILED}` ÷ `ddp-compile` has the geometric mean {mean:.2f}{judged}."
        )
    return "\n\n".join(parts)
