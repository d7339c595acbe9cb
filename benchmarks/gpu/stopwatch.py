"""The measurements, taken the same way inside every contender's process."""

import statistics
import time
from collections.abc import Sequence

import torch

from benchmarks.fitting import LOG_EVERY
from benchmarks.gpu import worker
from benchmarks.gpu.backends import require_kind
from ddpx.collectives import job
from ddpx.host import hardware

WARM_UP_STEPS = 10
# Untimed, once the card is free: its clock has dropped while the run waited.
_SETTLING_STEPS = 3
_WINDOW_SECONDS, _TIMED_SECONDS = 0.3, 1.0


def unpaused(start: float, end: float, pauses: Sequence[tuple[float, float]]) -> float:
    return end - start - sum(max(0, min(end, resumed) - max(start, paused)) for paused, resumed in pauses)


class Stopwatch:
    """Holds training back after step 10 until the card is free, times some windows, and ends the process."""

    def __init__(self, model: torch.nn.Module, kind: str) -> None:
        self.losses: dict[int, float] = {}
        self._model, self._kind = model, kind
        self._windows: list[tuple[int, float]] = []  # Steps and seconds.
        self._to_step_10 = 0.0
        self._last_step, self._next_step, self._since = 0, WARM_UP_STEPS, time.monotonic()

    def after(self, step: int) -> None:
        if step < self._next_step:
            return
        self._wait_for_device()
        now, steps = time.monotonic(), step - self._last_step
        if step == WARM_UP_STEPS:
            require_kind(self._device, self._kind)
            self._to_step_10 = unpaused(self._since, now, worker.wait_for_card())
            self._next_step += _SETTLING_STEPS
        else:
            if self._last_step > WARM_UP_STEPS:
                self._windows.append((steps, now - self._since))
                if self._kind == "cpu" or sum(seconds for _, seconds in self._windows) >= _TIMED_SECONDS:
                    self._finish()
            # Whole periods of logging, so that every window holds the same work.
            periods = 1 if self._kind == "cpu" else _WINDOW_SECONDS / (now - self._since) * steps / LOG_EVERY
            self._next_step += LOG_EVERY * max(1, round(periods))
        self._last_step, self._since = step, time.monotonic()

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters()).device

    def _wait_for_device(self) -> None:
        if self._device.type == "xla":
            job.current().backend.wait()
        elif self._device.type == "cuda":
            torch.cuda.synchronize()

    def _peak_bytes(self) -> int:
        if self._device.type == "xla":
            return job.current().backend.memory()["peak_bytes_used"]
        if self._device.type == "cuda":
            return torch.cuda.max_memory_reserved()  # A CUDA graph's pool does not count as allocated.
        return hardware.process_memory()["peak_bytes_used"]

    def _finish(self) -> None:
        windows_ms = [1000 * seconds / steps for steps, seconds in self._windows]
        measures = {
            "step_ms": statistics.median(windows_ms),
            "windows_ms": windows_ms,
            "timed_steps": sum(steps for steps, _ in self._windows),
            "to_step_10_s": self._to_step_10,
            "peak_gib": self._peak_bytes() / 2**30,
            "losses": {str(step): self.losses[step] for step in (10, 20)},
        }
        worker.finish_turn(measures)
