"""Check an in-place activation once for each dtype, and not at every call.

Before torch traces an in-place operator, it runs it on meta tensors to find errors. For these operators that
means a decomposition in Python, which takes a third of the time to trace a MobileNet.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ddpx.backends.xla.runtime.overrides import Override, operator_named

_ACTIVATIONS = "celu_ elu_ hardsigmoid_ hardswish_ hardtanh_ leaky_relu_ mish_"
# The numbers with which each operator and dtype last passed.
_passed: dict[Any, tuple[Any, ...]] = {}


def _check(name: str, stock: Callable[..., Tensor], x: Tensor, *numbers: Any) -> Tensor:
    if type(x) is not Tensor:  # A compiler may give symbols for numbers.
        return stock(x, *numbers)
    if _passed.get(key := (name, x.dtype)) != numbers:
        stock(x, *numbers)
        _passed[key] = numbers
    return x


OVERRIDES = tuple(
    Override(operator_named(name), "Meta", partial(_check, name), takes_stock_kernel=True)
    for name in _ACTIVATIONS.split()
)
