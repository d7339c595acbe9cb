"""What the steps of one native back end share: the compiler, the pool of CUDA graphs, and late checks."""

import operator
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.backend import Statistics, Step
from ddpx.backends.native.capture.cuda_graphs import Pool
from ddpx.backends.native.capture.executable import Executable
from ddpx.capture.observer import torch_internals
from ddpx.log import log

# On a GPU each check waits for the device, so they are run together.
_MOST_CHECKS = 100


class Runtime:
    def __init__(self, device: torch.device, upload: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
        self.device, self.upload = device, upload
        self.owns: Callable[[Tensor], bool] = operator.attrgetter(f"is_{device.type}")
        self.pool: Pool | None = None
        self.statistics, self.is_compiling = Statistics(), False
        self._checks: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

    def compile(self, executable: Executable, step: Step) -> float:
        """Returns the seconds that it took."""
        with torch_internals.ignoring_registrations():
            return self._compile(executable, step)

    def _compile(self, executable: Executable, step: Step) -> float:
        from ddpx.backends.native.capture import inductor

        inductor.require_compiler(self.device)
        if step.stats.is_rank_zero:
            log.info(f"Compiling the {step.name} with inductor.")
        started, misses, self.is_compiling = time.perf_counter(), inductor.cache_misses(), True
        try:
            executable.compile(step.name)
        finally:
            self.is_compiling = False
        seconds, is_hit = time.perf_counter() - started, inductor.cache_misses() == misses
        compiles, total, hits = self.statistics
        self.statistics = Statistics(compiles + (not is_hit), total + seconds, hits + is_hit)
        return seconds

    def check_later(self, checks: list[tuple[Callable[..., None], tuple[Any, ...]]]) -> None:
        self._checks += checks
        if self.device.type == "cpu" or len(self._checks) >= _MOST_CHECKS:
            self.run_checks()

    def run_checks(self) -> None:
        checks, self._checks = self._checks, []
        for check, args in checks:
            check(*(each.cpu() if isinstance(each, Tensor) else each for each in args))
