"""Adam and SGD by torch's fused kernels, for back ends that run operators one by one.

A kernel reads and writes each tensor once, where a rule takes a dozen passes. It is a host call, and so takes
the hyperparameters of the moment as Python numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ddpx.optim import rules
from ddpx.optim.rules import Rule, State

Tensors = list[Tensor]
# For each dtype: the weights, their gradients, and then each of the rule's buffers.
Columns = list[list[Tensors]]
# It takes an optimizer, a group's index, columns, their counter, and a tensor that is 1 to skip the step.
Kernel = Callable[[Optimizer, int, Columns, Tensor, Tensor | None], None]


def _adam(optimizer: Optimizer, index: int, columns: Columns, counter: Tensor, skip: Tensor | None) -> None:
    group = optimizer.param_groups[index]
    options: dict[str, Any] = {name: float(group[name]) for name in ("lr", "weight_decay", "eps")}
    options["beta1"], options["beta2"] = map(float, group["betas"])
    options |= {"amsgrad": group["amsgrad"], "maximize": group["maximize"], "found_inf": skip}
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    step = counter.add_(1 if skip is None else 1 - skip).float()
    for weights, gradients, exp_avgs, exp_avg_sqs, *maxima in columns:
        largest = maxima[0] if maxima else []
        kernel(weights, gradients, exp_avgs, exp_avg_sqs, largest, [step] * len(weights), **options)


def _sgd(optimizer: Optimizer, index: int, columns: Columns, counter: Tensor, skip: Tensor | None) -> None:
    group = optimizer.param_groups[index]
    options: dict[str, Any] = {name: float(group[name]) for name in ("lr", "weight_decay", "momentum")}
    # With no dampening, a momentum of zeros gives what torch's first step does.
    options |= {"dampening": 0.0, "is_first_step": False, "found_inf": skip}
    options |= {"nesterov": group["nesterov"], "maximize": group["maximize"]}
    if group["momentum"]:
        counter.add_(1 if skip is None else 1 - skip)
    for weights, gradients, *momenta in columns:
        torch._fused_sgd_(weights, gradients, momenta[0] if momenta else [], **options)


def kernel_for(rule: Rule, optimizer: Optimizer, parameters: Sequence[Tensor]) -> Kernel | None:
    if type(rule) is rules.Adam:
        return _adam
    # On a CPU, torch 2.9's kernel for SGD leaves half-precision weights as they are.
    is_covered = all(each.itemsize >= 4 or not each.is_cpu for each in parameters)
    is_plain = type(rule) is rules.Sgd and not any(group["dampening"] for group in optimizer.param_groups)
    return _sgd if is_plain and is_covered else None


def _has_layout_of(tensor: Tensor, weight: Tensor) -> bool:
    is_laid_out = tensor.stride() == weight.stride() or (tensor.is_contiguous() and weight.is_contiguous())
    return is_laid_out and tensor.dtype == weight.dtype


def operands(weight: Tensor, gradient: Tensor, buffers: State) -> tuple[Tensor, Tensor]:
    """The kernels walk memory in order, so all must be dense and alike. The buffers are changed for good."""
    if not weight.is_contiguous() and not _has_layout_of(torch.empty_like(weight), weight):
        weight = weight.contiguous()
    for buffer in buffers.values():
        if not _has_layout_of(buffer, weight):
            buffer.data = torch.empty_like(weight).copy_(buffer)
    return weight, gradient if _has_layout_of(gradient, weight) else torch.empty_like(weight).copy_(gradient)
