"""The gradient of `x[i]`, as attention's packed projections have it. This one stays in XLA.

torch_xla pads the gradient with zeros, and XLA:CPU does not vectorize a fused loop that pads.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import supported
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten


def _backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    if not supported(grad):
        return NotImplemented
    dim %= len(sizes)
    chosen = torch.arange(sizes[dim], device=grad.device) == index % sizes[dim]
    chosen = torch.view_copy(chosen, [size if i == dim else 1 for i, size in enumerate(sizes)])
    return torch.where(chosen, torch.unsqueeze_copy(grad, dim), grad.new_zeros(()))


OVERRIDES = (Override(aten.select_backward.default, "XLA", _backward),)
