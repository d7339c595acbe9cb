"""Check functions' values and gradients on XLA against eager PyTorch, many cases to one compile."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import ddpx  # noqa: F401  Loads libpython for torch_xla.

# isort: split
import torch_xla
from torch_xla.debug import metrics

xla = torch_xla._XLAC


@dataclass
class Case:
    kernel: str | None  # The kernel that must run, or None for a case that is left to XLA.
    function: Callable[..., Tensor]
    inputs: list[Any]  # A shape stands for a random tensor whose gradient is checked.


def case(kernel: str | None, function: Callable[..., Tensor], *inputs: Any, **options: Any) -> Case:
    return Case(kernel, partial(function, **options), list(inputs))


def kernels_in(tensors: list[Tensor]) -> set[str]:
    return set(re.findall(r'call_target="ddpx\.([\w.]+)', xla._get_xla_tensors_hlo(tensors)))


def derivatives(function: Callable[..., Tensor], inputs: list[Any], order: int, dtype: Any) -> list[Tensor]:
    """The function's value, then its gradients, then for order 2 the gradients of those."""
    leaves = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
    results = latest = [function(*inputs)]
    generator = torch.Generator().manual_seed(1)
    for remaining in reversed(range(order)):
        noise = [torch.randn(value.shape, generator=generator).to(dtype) for value in latest]
        pairs = [
            (v, n.to(v.dtype).to(v.device)) for v, n in zip(latest, noise, strict=True) if v.requires_grad
        ]
        outputs, cotangents = zip(*pairs, strict=True)
        latest = list(
            torch.autograd.grad(
                outputs, leaves, cotangents, create_graph=remaining > 0, materialize_grads=True
            )
        )
        results = results + latest
    return [result.detach() for result in results]


def place(case: Case, values: list[Any], device: str, dtype: torch.dtype) -> list[Any]:
    return [
        (value.to(dtype) if value.is_floating_point() else value)
        .to(device)
        .requires_grad_(isinstance(spec, tuple))
        if isinstance(value, Tensor)
        else value
        for spec, value in zip(case.inputs, values, strict=True)
    ]


def check(
    cases: list[Case], dtype: torch.dtype = torch.float32, order: int = 1, against_same_dtype: bool = False
) -> None:
    """Compare with float64 eager PyTorch on the same inputs, relative to each result's largest value."""
    tolerance = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-7}[dtype]
    actual, expected = [], []
    metrics.clear_counters()
    for number, item in enumerate(cases):
        values = [torch.randn(spec).to(dtype) if isinstance(spec, tuple) else spec for spec in item.inputs]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if against_same_dtype else SDPBackend.MATH):
            inputs = place(item, values, "cpu", dtype if against_same_dtype else torch.float64)
            expected.append([each.double() for each in derivatives(item.function, inputs, order, dtype)])
        actual.append(derivatives(item.function, place(item, values, "xla", dtype), order, dtype))
        used = kernels_in(actual[-1])
        assert item.kernel in used if item.kernel else not used, f"case {number} ran {used}"
    assert not metrics.executed_fallback_ops()
    torch_xla.sync()
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        for position, (result, reference) in enumerate(zip(ours, theirs, strict=True)):
            assert result.dtype == dtype
            torch.testing.assert_close(
                result.cpu().double(),
                reference,
                rtol=0,
                atol=tolerance * reference.abs().max().item(),
                msg=lambda text, where=(number, position): f"case and result {where}: {text}",
            )
