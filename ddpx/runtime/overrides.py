"""How Python code takes the place of one of torch_xla's kernels in the dispatcher, and stands aside."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Override:
    """A kernel for one operator. It returns `NotImplemented` to leave a case to the kernel before it.

    At the key `XLA`, torch's own derivative formulas still apply, and view operators are not allowed.
    At `AutogradXLA` the kernel sees a composite operator whole, and must supply the derivative.
    """

    operator: Any
    key: str
    kernel: Callable[..., Any]
    # If set, `kernel` gets the kernel before it as its first argument.
    takes_stock_kernel: bool = False

    def dispatch(self, previous: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if self.takes_stock_kernel:
            return self.kernel(partial(previous.call_boxed, keys), *args, **kwargs)
        if self.key == "XLA" or not _intercepted(args):
            result = self.kernel(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return previous.call_boxed(keys, *args, **kwargs)


def _intercepted(args: Sequence[Any]) -> bool:
    """Whether something below autograd (DTensor, a dispatch mode, torch.func) expects ATen operators."""
    return (
        any(isinstance(value, Tensor) and type(value) not in _PLAIN for value in args)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def register(overrides: Iterable[Override]) -> torch.library.Library:
    """Put the overrides on top of the present kernels, for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for override in overrides:
            previous = torch.library.get_kernel(override.operator, override.key)
            kernel = partial(override.dispatch, previous)
            library.impl(override.operator, kernel, override.key, with_keyset=True, allow_override=True)
    return library


def widen(dtype: torch.dtype) -> torch.dtype:
    """The type to compute in: float32 for the half-precision types."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype
