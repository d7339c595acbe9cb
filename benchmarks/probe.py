"""The measurements, taken the same way inside every contender's process."""

import re
import time
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch_xla.core.xla_model as xm
from torch_xla.debug import metrics


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What a replica reports of some steps. The first turn is the setup, and has none."""

    seconds: float
    host_seconds: list[float]  # The main thread's CPU time in each step, which leaves out its waits.
    memory_mb: float
    peak_mb: float
    compiles: int
    losses: dict[int, float]


def _memory_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


class Probe:
    """Holds training back between turns, and reports each once the device has finished it."""

    def __init__(self, pipe: Connection, *, xla: bool) -> None:
        self._pipe, self._xla, self._last_step = pipe, xla, 0
        self.losses: dict[int, float] = {}
        self._started, self._host_clock = time.perf_counter(), [time.thread_time()]

    def after(self, step: int) -> None:
        """Step 0 is the end of setup."""
        self._host_clock.append(time.thread_time())
        if step < self._last_step:
            return
        if self._xla:
            xm.wait_device_ops()
        turn = Turn(
            seconds=time.perf_counter() - self._started,
            host_seconds=[end - start for start, end in pairwise(self._host_clock)],
            memory_mb=_memory_mb("VmRSS"),
            peak_mb=_memory_mb("VmHWM"),
            compiles=self._compiles(),
            losses=self.losses,
        )
        self._pipe.send(turn)
        self._last_step += self._pipe.recv()
        self._started, self._host_clock = time.perf_counter(), [time.thread_time()]

    def _compiles(self) -> int:
        if self._xla:
            return (metrics.metric_data("CompileTime") or [0])[0]
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]
