"""How Python code takes the place of one of torch_xla's kernels in the dispatcher, and stands aside."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_NUMBERS = (bool, int, float, complex)
_SCALING = (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor)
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

    def dispatch(self, previous: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
        if self.takes_stock_kernel:
            return self.kernel(partial(previous, keys), *args, **kwargs)
        if self.key == "XLA" or not _intercepted(args):
            result = self.kernel(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return previous(keys, *args, **kwargs)


def _present_kernel(operator: Any, key: str) -> Callable[..., Any]:
    call = torch.library.get_kernel(operator, key).call_boxed
    return lambda keys, *args, **kwargs: call(keys, *with_tensors(operator, args), **kwargs)


@cache
def _tensor_positions(operator: Any) -> list[int]:
    parameters = enumerate(operator._schema.arguments)
    return [i for i, each in parameters if isinstance(each.type, torch.TensorType) and not each.kwarg_only]


def with_tensors(operator: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The 2 of `x / 2` reaches Python as a number, and must leave as a tensor, of the result's type."""
    for position in _tensor_positions(operator):
        if isinstance(number := args[position], _NUMBERS):
            operands = [args[i] for i in _tensor_positions(operator)]
            dtype = torch.result_type(operands[0], operands[-1])
            if operator in _SCALING and position == 1 and isinstance(args[0], Tensor) and args[0].dim():
                dtype = widen(dtype)  # As in eager. It does not widen the result.
            exact = {float: torch.float64, complex: torch.complex128}.get(type(number))
            tensor = torch.tensor(number, dtype=exact, device="cpu").to(dtype)
            return with_tensors(operator, (*args[:position], tensor, *args[position + 1 :]))
    return args


def operator_named(full_name: str) -> Any:
    """ATen's operator for a name such as `mean` or `mean.dim`."""
    name, _, overload = full_name.partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _intercepted(args: Sequence[Any]) -> bool:
    """Whether something below autograd (DTensor, a dispatch mode, torch.func) expects ATen operators."""
    return (
        any(isinstance(value, Tensor) and type(value) not in _PLAIN for value in args)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def register(overrides: Iterable[Override]) -> torch.library.Library:
    """Put each override on top of the kernel before it, for as long as the result lives."""
    # Those of one operator call each other directly: a way through the dispatcher costs more than most do.
    kernels: dict[tuple[Any, str], Callable[..., Any]] = {}
    for override in overrides:
        place = override.operator, override.key
        kernels[place] = partial(override.dispatch, kernels.get(place) or _present_kernel(*place))
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (operator, key), kernel in kernels.items():
            library.impl(operator, kernel, key, with_keyset=True, allow_override=True)
    return library


def widen(dtype: torch.dtype) -> torch.dtype:
    """The type to compute in: float32 for the half-precision types."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def is_integral(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and not dtype.is_complex
