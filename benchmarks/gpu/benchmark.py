"""The benchmark's parts, one for each workload and contender, and the table that they fill."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.gpu import contenders
from benchmarks.gpu.contenders import BASELINE, CONTENDERS
from benchmarks.gpu.host import Host
from benchmarks.gpu.pool import Task
from benchmarks.gpu.session import FAIL, NOT_RUN, PASS, Part, Row, cell
from benchmarks.gpu.workloads import WORKLOADS, step_flops, workload_of
from benchmarks.report import BFLOAT16_TOLERANCE, number, table, with_spread
from ddpx.host import hardware

_FLOPS = "flops"
_TURN_SECONDS, _SECONDS_TO_PREPARE = 30, 240
# A rehearsal's few cores may be busy with other work.
_REHEARSAL_PATIENCE = 10
# XLA's share is a hard limit, where the others' is an estimate.
_ROOM_FOR_XLA = 2


def _measure(workload: str, contender: str, kind: str) -> None:
    """With empty caches of its own, so that no run's time to step 10 depends on those before it."""
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DDPX_CACHE_DIR"):
        os.environ[name] = str(Path(name.lower()).absolute())
    contenders.measure(workload, contender, kind)


def _count_flops(workload: str, is_rehearsal: bool) -> dict[str, int]:
    return {_FLOPS: step_flops(workload_of(workload, is_rehearsal))}


def _off_by(row: Row, reference: Row) -> float:
    pairs = [(loss, reference.measures["losses"][step]) for step, loss in row.measures["losses"].items()]
    differences = [abs(loss / expected - 1) for loss, expected in pairs]
    return max(each if math.isfinite(each) else math.inf for each in differences)


class Benchmark:
    """`is_chosen` is asked about names such as `bench/gpt2/compile`."""

    def __init__(self, host: Host, is_chosen: Callable[[str], bool]) -> None:
        self._host = host
        self._peak_flops = hardware.peak_flops_of(host.name)
        runs = [part for part in self._runs() if is_chosen(part.task.name)]
        counted = dict.fromkeys(part.task.name.split("/")[1] for part in runs if not part.lacks)
        self.parts: Sequence[Part] = [*map(self._flops_part, counted), *runs]

    def _flops_part(self, workload: str) -> Part:
        count = partial(_count_flops, workload, self._host.is_rehearsal)
        # It never asks for the card, but as a timed task it is paused, where others are waited for.
        return Part(
            Task(
                name=f"bench/{workload}/{_FLOPS}",
                function=count,
                is_timed=True,
                seconds_to_prepare=_SECONDS_TO_PREPARE,
            )
        )

    def _runs(self) -> Iterator[Part]:
        host = self._host
        patience = _REHEARSAL_PATIENCE if host.is_rehearsal else 1
        # Most of a compile is one thread's work, so a few workers each keep all the cores busy.
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(1, host.cores // 4))}
        for workload_name, workload in WORKLOADS.items():
            for name, contender in CONTENDERS.items():
                gigabytes = workload.gigabytes * (_ROOM_FOR_XLA if contender.is_xla else 1)
                task = Task(
                    name=f"bench/{workload_name}/{name}",
                    function=partial(_measure, workload_name, name, host.kind),
                    environments=[host.environment(gigabytes) | threads],
                    gigabytes=host.gigabytes(gigabytes),
                    seconds=patience * _TURN_SECONDS,
                    seconds_to_prepare=patience * _SECONDS_TO_PREPARE,
                    is_timed=True,
                )
                yield Part(task, lacks=contender.backend.lacks if contender.backend else None)

    def review(self, rows: dict[str, Row]) -> list[Row]:
        """A fast run that computes something else must not count, so each is set against the baseline."""
        reviewed = []
        for row in (rows[part.task.name] for part in self.parts):
            if "losses" in row.measures:
                prefix = row.name.rpartition("/")[0]
                row = self._compared(row, rows.get(f"{prefix}/{BASELINE}"), rows[f"{prefix}/{_FLOPS}"])
            reviewed.append(row)
        return reviewed

    def _compared(self, row: Row, baseline: Row | None, count: Row) -> Row:
        measures = dict(row.measures)
        if count.result == PASS:
            measures["teraflops"] = count.measures[_FLOPS] / measures["step_ms"] / 1e9
            if self._peak_flops:
                measures["mfu"] = measures["teraflops"] * 1e12 / self._peak_flops
        reference, note = row, f"its losses are unchecked, since `{BASELINE}` has no row"
        if baseline is not None and baseline.result == PASS:
            reference, measures["off_by"] = baseline, _off_by(row, baseline)
            is_of_this_command = any(part.task.name == baseline.name for part in self.parts)
            note = "" if is_of_this_command else f"against `{BASELINE}` in an earlier command"
            measures["speed_up"] = baseline.measures["step_ms"] / measures["step_ms"]
        if _off_by(row, reference) > BFLOAT16_TOLERANCE:
            losses = (list(map(number, each.measures["losses"].values())) for each in (row, reference))
            detail = "its losses are {}, and the baseline's {}".format(*map(" and ".join, losses))
            return replace(row, result=FAIL, detail=detail, measures=measures)
        return replace(row, detail=note, measures=measures)

    def table(self, rows: Sequence[Row]) -> str:
        header = ["Workload", "Contender", "Device", "Step, ms", f"Speed ÷ `{BASELINE}`", "To step 10, s"]
        header += ["Peak, GiB", "TFLOP/s", "MFU", "Loss off by", "Note"]
        shown = [row for row in rows if not row.name.endswith(f"/{_FLOPS}") or row.result == FAIL]
        return table(header, map(self._cells, shown))

    def _cells(self, row: Row) -> list[str]:
        _, workload, name = row.name.split("/")
        formats: dict[str, Callable] = {
            "windows_ms": with_spread,
            "speed_up": "{:.2f}".format,
            "to_step_10_s": number,
            "peak_gib": "{:.1f}".format,
            "teraflops": number,
            "mfu": "{:.1%}".format,
            "off_by": "{:.0e}".format,
        }
        figures = [show(row.measures[key]) if key in row.measures else "" for key, show in formats.items()]
        if row.result != PASS:
            note = f"{row.result}: {cell(row.detail)}"
        else:
            stand_in = CONTENDERS[name].stand_in if self._host.is_rehearsal else ""
            note = "; ".join(filter(None, [stand_in, row.detail]))
        return [workload, f"`{name}`", "" if row.result == NOT_RUN else self._host.name, *figures, note]
