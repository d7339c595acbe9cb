"""Put a function of CPU tensors into the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.runtime.host_call import Spec, host_call

Shape = Sequence[int]

_HALVES = (torch.bfloat16, torch.float16)


def widen(dtype: torch.dtype) -> torch.dtype:
    """The type to compute in. ATen's half-precision kernels crawl on CPUs with no such instructions."""
    return torch.float32 if dtype in _HALVES else dtype


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def call(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Spec | None],
    *options: Any,
) -> list[Any]:
    """Trace `function(*inputs, *outputs, *options)`, which fills the outputs that are not `None`.

    `function` must be a module's global and `options` plain values, because their text names the call.
    Half-precision tensors reach it as float32, and the results are rounded once.
    """
    present = [item is not None for item in (*inputs, *outputs)]

    def run(given: list[Tensor], made: list[Tensor]) -> None:
        buffers = iter(given + made)
        function(*[next(buffers) if here else None for here in present], *options)

    pattern = "".join("x" if here else "-" for here in present)
    results = iter(
        host_call(
            f"{function.__module__.rpartition('.')[2]}.{function.__name__}{options} {pattern}",
            run,
            [_cast(tensor, widen(tensor.dtype)) for tensor in inputs if tensor is not None],
            [(spec[0], widen(spec[1])) for spec in outputs if spec is not None],
        )
    )
    return [None if spec is None else _cast(next(results), spec[1]) for spec in outputs]


def like(tensor: Tensor | None, wanted: bool = True) -> Spec | None:
    return (tensor.shape, tensor.dtype) if wanted and tensor is not None else None


def fill(outputs: Sequence[Tensor | None], results: Sequence[Tensor]) -> None:
    """Copy into XLA's buffers, for the kernels that cannot write there themselves."""
    for output, result in zip(outputs, results, strict=True):
        if output is not None:
            output.copy_(result)
