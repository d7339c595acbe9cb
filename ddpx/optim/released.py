"""What `parameter.grad` holds once its memory is given up. None would pass for "no gradient"."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from ddpx.errors import DDPXError
from ddpx.hollow import Hollow


class ReleasedGradient(Hollow):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise DDPXError(
            "This gradient was released after the update, since no hook that runs between steps names "
            "`.grad`. Name it in the hook that reads it, or read it in on_before_optimizer_step."
        )

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"ReleasedGradient(size={tuple(self.shape)})"


_stand_in = functools.cache(ReleasedGradient.shaped)


def release(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = _stand_in(parameter.shape, parameter.dtype, parameter.device)
