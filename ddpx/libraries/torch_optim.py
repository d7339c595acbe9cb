"""torch's learning rate schedulers."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ddpx import trace
from ddpx.patches import Changes, Span, patch

__replay_scope__ = "observed"


def _is_current(scheduler: Any) -> bool:
    rates = [group["lr"] for group in scheduler.optimizer.param_groups]
    return not any(map(torch.is_tensor, rates)) and rates == getattr(scheduler, "_last_lr", None)


@patch(
    "`get_last_lr` reads the optimizer's groups, in a step",
    Span.RUN,
    "Its own list is replaced at each step, so a step that logs it would never be replayed",
)
def last_rates_from_groups(changes: Changes) -> None:
    stock = LRScheduler.get_last_lr

    def get_last_lr(scheduler: LRScheduler) -> Any:
        if trace.current() is None or not trace.decide("the scheduler's rates", _is_current, scheduler):
            return stock(scheduler)
        return [group["lr"] for group in scheduler.optimizer.param_groups]

    changes.set(LRScheduler, "get_last_lr", get_last_lr)
