"""Learning-rate schedules, stepped at every update. `warmup` is a fraction of `total_steps`."""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def _warmed_up(optimizer: Optimizer, warmup_steps: int, factor: Callable[[int], float]) -> LambdaLR:
    return LambdaLR(optimizer, lambda n: (n + 1) / warmup_steps if n < warmup_steps else factor(n))


def constant(optimizer: Optimizer, *, total_steps: int, warmup: float) -> LambdaLR:
    return _warmed_up(optimizer, round(warmup * total_steps), lambda n: 1.0)


def cosine(optimizer: Optimizer, *, total_steps: int, warmup: float) -> LambdaLR:
    """Fall to zero along half a cosine."""
    start = round(warmup * total_steps)
    length = max(1, total_steps - start)
    return _warmed_up(optimizer, start, lambda n: (1 + math.cos(math.pi * min(1, (n - start) / length))) / 2)


def step(optimizer: Optimizer, *, total_steps: int, warmup: float, stages: int, gamma: float) -> LambdaLR:
    """Cut the run into equal stages, and multiply the rate by `gamma` from each to the next."""
    return _warmed_up(
        optimizer, round(warmup * total_steps), lambda n: gamma ** min(stages - 1, n * stages // total_steps)
    )
