"""The measurements, taken the same way inside every contender's process."""

import re
import statistics
import time
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
import torch_xla.core.xla_model as xm
from torch_xla.debug import metrics


@dataclass(frozen=True)
class Reading:
    seconds: float
    host_seconds: float  # The main thread's CPU time, which leaves out its waits.
    memory_mb: float


def _memory_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


class Probe:
    """Reads the clocks after chosen steps, once the device has finished them. Step 0 is the end of setup."""

    def __init__(self, steps: Collection[int], *, xla: bool) -> None:
        self._steps, self._xla = steps, xla
        self._started = time.perf_counter()
        self.readings: dict[int, Reading] = {}
        self._host_clock: list[float] = []
        self.losses: dict[int, float] = {}

    def after(self, step: int) -> None:
        self._host_clock.append(time.thread_time())
        if step not in self._steps:
            return
        if self._xla:
            xm.wait_device_ops()
        self.readings[step] = Reading(
            time.perf_counter() - self._started, time.thread_time(), _memory_mb("VmRSS")
        )

    def summary(self, first: int, last: int) -> dict[str, float]:
        start, end = self.readings[first], self.readings[last]
        if self._xla:
            compiles = metrics.metric_data("CompileTime")[0]
        else:
            compiles = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return {
            "step_ms": 1000 * (end.seconds - start.seconds) / (last - first),
            "host_ms": 1000 * (end.host_seconds - start.host_seconds) / (last - first),
            "usual_host_ms": 1000
            * statistics.median(b - a for a, b in pairwise(self._host_clock[first : last + 1])),
            "setup_s": self.readings[0].seconds,
            "warm_up_s": start.seconds,
            "compiles": compiles,
            "peak_mb": _memory_mb("VmHWM"),
            "growth_percent": 100 * (end.memory_mb / start.memory_mb - 1),
        }
