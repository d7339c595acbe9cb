"""torch's distributions, whose checks of their arguments read from the device."""

from typing import Any

import torch
from torch import Tensor

from ddpx import trace
from ddpx.host.frames import users_line
from ddpx.patches import Changes, Span, patch

__replay_scope__ = "trusted"


def _require(is_valid: Tensor, line: str) -> None:
    if not is_valid.all():
        raise ValueError(
            f"At {line}, a distribution's parameter or sample is outside its support, or is NaN."
        )


@patch("The checks of `torch.distributions` are host calls", Span.STEP, "A replay can repeat those")
def checking_on_the_host(changes: Changes) -> None:
    stock = torch._is_all_true

    def is_all_true(is_valid: Tensor) -> Any:
        with trace.unobserved():
            passes, line = bool(stock(is_valid)), users_line()
        if not passes:
            return stock(is_valid)
        trace.host_call(_require, is_valid, line)
        return True

    changes.set(torch, "_is_all_true", is_all_true)
