"""What the kernels share: putting a function of CPU tensors into the graph, and telling when to."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels import channels_last, team
from ddpx.backends.xla.runtime.host_call import Spec, host_call
from ddpx.backends.xla.runtime.overrides import widen

Shape = Sequence[int]

_FEWEST_ELEMENTS = 2**10
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_failures: list[str] = []


def kernel_failure() -> str | None:
    """The error of the last kernel that raised one."""
    return _failures[-1] if _failures else None


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@cache
def multiplies_in(dtype: torch.dtype) -> bool:
    """Whether ATen's products are fast in this type. In half precision they crawl without instructions."""
    if dtype == torch.bfloat16:
        has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype != torch.float16


def call(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Spec | None],
    *options: Any,
    maps: tuple[int, int] = (0, 0),
    widens: bool = True,
    flops: int = 0,
) -> list[Any]:
    """Trace `function(*inputs, *outputs, *options)`, which fills the outputs that are not `None`.

    `function` must be a module's global and `options` plain values, because their text names the call.
    With `widens`, half-precision tensors reach it as float32, and the results are rounded once.

    `maps` counts the first inputs and outputs that are feature maps. The kernel sees their usual shape, laid
    out with the channels innermost. `flops` are those of its products, which XLA cannot see.
    """
    are_maps = [i < maps[0] for i in range(len(inputs))] + [i < maps[1] for i in range(len(outputs))]
    pattern = "".join(
        "-" if item is None else "m" if is_map else "x"
        for item, is_map in zip((*inputs, *outputs), are_maps, strict=True)
    )

    def run(given: list[Tensor], made: list[Tensor]) -> None:
        buffers = iter(given + made)
        tensors = [
            None if kind == "-" else next(buffers).movedim(-1, 1) if kind == "m" else next(buffers)
            for kind in pattern
        ]
        try:
            team.run(partial(function, *tensors, *options))
        except Exception as error:
            # XLA reports it too, but late, and torch_xla aborts if Python then reads the graph's outputs.
            _failures.append(f"{type(error).__name__}: {str(error).rstrip('.')}.")
            raise

    def operand(tensor: Tensor, is_map: bool) -> Tensor:
        tensor = channels_last.to_last(tensor) if is_map else tensor
        return _cast(tensor, widen(tensor.dtype)) if widens else tensor

    def buffer(shape: Shape, dtype: torch.dtype, is_map: bool) -> Spec:
        shape = [shape[dim] for dim in channels_last.order(len(shape))] if is_map else shape
        return shape, widen(dtype) if widens else dtype

    def result(tensor: Tensor, dtype: torch.dtype, is_map: bool) -> Tensor:
        return channels_last.from_last(_cast(tensor, dtype)) if is_map else _cast(tensor, dtype)

    team.start()
    made = iter(
        host_call(
            f"{function.__module__.rpartition('.')[2]}.{function.__name__}{options} {pattern} flops={flops}",
            run,
            [operand(tensor, i < maps[0]) for i, tensor in enumerate(inputs) if tensor is not None],
            [buffer(*spec, i < maps[1]) for i, spec in enumerate(outputs) if spec is not None],
        )
    )
    return [spec and result(next(made), spec[1], i < maps[1]) for i, spec in enumerate(outputs)]


def as_rows(maps: Tensor) -> Tensor:
    """Inside a kernel: a feature map as a matrix with one column for each channel."""
    return maps.movedim(1, -1).view(-1, maps.shape[1])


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
