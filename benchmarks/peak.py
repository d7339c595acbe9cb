"""How much arithmetic a step needs, and how much this machine can do."""

import functools
import timeit

import torch

from benchmarks.workloads import ALL, loss_of
from ddpx import flops

_SIDE = 1536


@functools.cache
def step_flops(name: str) -> int:
    workload = ALL[name]
    model, batch = workload.model(), workload.batch(torch.Generator())
    with flops.Counter() as counter:
        loss_of(model, batch).backward()
    return counter.total


@functools.cache
def flops_a_second(precision: str) -> float:
    """The best of several large products on all cores, by BLAS and by oneDNN."""
    square = torch.randn(_SIDE, _SIDE)
    operands = [square, square.to_mkldnn()]
    if precision == "bf16-mixed" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        operands.append(square.bfloat16())
    products = (functools.partial(torch.nn.functional.linear, each, each) for each in operands)
    return 2 * _SIDE**3 / min(min(timeit.repeat(product, number=1, repeat=10)) for product in products)


def share_of_peak(name: str, replicas: int, step_ms: float) -> float:
    return replicas * step_flops(name) / (step_ms / 1000) / flops_a_second(ALL[name].precision)
