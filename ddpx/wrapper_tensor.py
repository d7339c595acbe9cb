"""Tensors that hold no values of their own."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ddpx.errors import DDPXError

__replay_scope__ = "trusted"


class AroundField(property):
    """A field of `Tensor` with another setter, which differs only for wrapper tensors.

    Replay's observer accounts for it as for the field itself.
    """

    def __init__(self, field: Any, assign: Callable[[Tensor, Any], None]) -> None:
        super().__init__(field.__get__, assign)
        self.field = field


class WrapperTensor(Tensor):
    """It has a shape, a dtype and a device. A subclass says what using it means, and tells `ddpx.trace`."""

    # No buffer is behind it, so no step takes it for an input or an output.
    is_xla = False

    @classmethod
    def shaped(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> Self:
        with torch._C.DisableTorchFunction():
            return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise DDPXError(f"{func} got a {cls.__name__} tensor from outside Python. Pass its clone().")
