"""Counts the arithmetic of the matrix products in a step, which is what MFU is made of."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ddpx.dispatch_modes import run_operator

aten = torch.ops.aten

# Whole recurrent layers, and their work as a multiple of the forward pass's.
_RECURRENT = {
    aten.mkldnn_rnn_layer: 1,
    aten.mkldnn_rnn_layer_backward: 2,
    aten._cudnn_rnn: 1,
    aten._cudnn_rnn_backward: 2,
}


def of_convolution(x: Sequence[int], result: Sequence[int], weight: Sequence[int], transposed: bool) -> int:
    """From the shapes. The input's gradient and the weight's each take as many again."""
    return 2 * math.prod(x if transposed else result) * math.prod(weight[1:])


def of_attention(query: Tensor, key: Tensor, is_backward: bool) -> int:
    return 4 * query.numel() * key.shape[2] * (1 + is_backward)


def of_recurrence(x: Tensor, weights: Sequence[Any]) -> int:
    """Each matrix among `weights` multiplies each position of each sequence."""
    matrices = [each for each in weights if isinstance(each, Tensor) and each.dim() == 2]
    return 2 * x.shape[:-1].numel() * sum(each.numel() for each in matrices)


class Counter(TorchDispatchMode):
    """Counts the operators that run. `FlopCounterMode` decomposes them, which changes the step's numbers.

    A dispatch mode would change a traced graph, so XLA's back end counts in the graph instead.
    """

    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result, family = run_operator(operator, args, kwargs), operator.overloadpacket
        if family is aten.convolution_backward:  # torch's formula ignores groups.
            grad, x, weight = (each.shape for each in args[:3])
            self.total += sum(args[-1][:2]) * of_convolution(x, grad, weight, args[7])
        elif family is aten._scaled_dot_product_flash_attention_for_cpu:  # torch has no formula for these.
            self.total += of_attention(args[0], args[1], is_backward=False)
        elif family is aten._scaled_dot_product_flash_attention_for_cpu_backward:
            self.total += of_attention(args[1], args[2], is_backward=True)
        elif family in _RECURRENT:
            self.total += _RECURRENT[family] * of_recurrence(args[0], tree_leaves(args[1:3]))
        elif formula := flop_registry.get(family):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result
