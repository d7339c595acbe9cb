"""How a kernel takes an operator's place in the dispatcher, and when it stands aside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Override:
    """A kernel for one operator. It returns `NotImplemented` to leave a case to XLA.

    At the key `XLA`, torch's own derivative formulas still apply, and view operators are not allowed.
    At `AutogradXLA` the kernel sees a composite operator whole, and must supply the derivative.
    """

    operator: Any
    key: str
    kernel: Callable[..., Any]

    def dispatch(self, previous: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in args if isinstance(value, Tensor)]
        if self.key == "XLA" or not _intercepted(tensors):
            result = self.kernel(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return previous.call_boxed(keys, *args, **kwargs)


def _intercepted(tensors: Sequence[Tensor]) -> bool:
    """Whether something below autograd (DTensor, a dispatch mode, torch.func) expects ATen operators."""
    return (
        any(type(tensor) not in _PLAIN for tensor in tensors)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def supported(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the tensors are on XLA, not empty and of one floating type. XLA reports what is wrong."""
    return first.dtype in _FLOATS and all(
        tensor is None or (tensor.is_xla and tensor.dtype == first.dtype and tensor.numel() > 0)
        for tensor in (first, *others)
    )


def differentiable_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `function`, built from XLA's own operators so that they have derivatives too."""
    # Aliases keep apart the gradients of arguments that are one tensor, or are computed from one another.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    wanted = {i: alias for i, alias in enumerate(aliases) if alias is not None and alias.requires_grad}
    with torch.autocast("xla", enabled=False):
        found = torch.autograd.grad(function(*aliases), list(wanted.values()), grad, create_graph=True)
    by_position = dict(zip(wanted, found, strict=True))
    return [by_position.get(i) for i in range(len(inputs))]
