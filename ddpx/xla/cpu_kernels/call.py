"""What the kernels share: putting a function of CPU tensors into the graph, and telling when to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpx.xla import reads
from ddpx.xla.cpu_kernels import team
from ddpx.xla.host_call import Spec, host_call
from ddpx.xla.overrides import widen

Shape = Sequence[int]

_FEWEST_ELEMENTS = 2**10
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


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
    Half-precision tensors reach it as float32, and the results are rounded once: ATen's own
    half-precision kernels crawl on CPUs with no such instructions.
    """
    present = [item is not None for item in (*inputs, *outputs)]

    def run(given: list[Tensor], made: list[Tensor]) -> None:
        buffers = iter(given + made)
        try:
            team.run(partial(function, *[next(buffers) if here else None for here in present], *options))
        except Exception as error:
            # XLA reports it too, but late, and torch_xla aborts if Python then reads the graph's outputs.
            reads.access.kernel_failure = f"{type(error).__name__}: {str(error).rstrip('.')}."
            raise

    team.start()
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


def supported(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the tensors are on XLA, not empty and of one floating type. XLA reports what is wrong."""
    return first.dtype in _FLOATS and all(
        tensor is None or (tensor.device.type == "xla" and tensor.dtype == first.dtype and tensor.numel() > 0)
        for tensor in (first, *others)
    )


def is_worth_a_call(*tensors: Tensor) -> bool:
    """A call takes the GIL, which costs more than XLA takes for a few elements."""
    return any(tensor.numel() >= _FEWEST_ELEMENTS for tensor in tensors)


def differentiable_gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], grad: Tensor | Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of `function`, built from XLA's own operators so that they have derivatives too."""
    # Aliases keep apart the gradients of arguments that are one tensor, or are computed from one another.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    wanted = {i: alias for i, alias in enumerate(aliases) if alias is not None and alias.requires_grad}
    with torch.autocast("xla", enabled=False):
        found = torch.autograd.grad(function(*aliases), list(wanted.values()), grad, create_graph=True)
    by_position = dict(zip(wanted, found, strict=True))
    return [by_position.get(i) for i in range(len(inputs))]
