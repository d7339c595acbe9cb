"""Operators of several steps, which eager PyTorch computes in float32 and rounds once.

torch_xla rounds after each step, counts included: the variance of 20,000 values near 100 came out 160 times
too large, and a mean of ones as 1.008.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ddpx.backends.xla.runtime.overrides import Override, operator_named

_HALF = (torch.bfloat16, torch.float16)
_OPERATORS = """
    mean mean.dim var.correction var_mean.correction std.correction std_mean.correction prod prod.dim_int
    cumsum cumprod logsumexp linalg_vector_norm _softmax _softmax_backward_data _log_softmax
    _log_softmax_backward_data mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits nll_loss_forward
    nll_loss_backward nll_loss2d_forward nll_loss2d_backward avg_pool2d avg_pool3d _adaptive_avg_pool2d
    _adaptive_avg_pool3d embedding_dense_backward scatter_add index_add
"""


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _HALF:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value


def _in_float32(stock: Any, *args: Any, **options: Any) -> Any:
    dtypes = {value.dtype for value in args if isinstance(value, Tensor) and value.is_floating_point()}
    dtype = options.get("dtype") or (dtypes.pop() if len(dtypes) == 1 else None)
    if dtype not in _HALF:
        return stock(*args, **options)
    results = stock(*map(_widened, args), **{name: _widened(value) for name, value in options.items()})
    return pytree.tree_map_only(Tensor, lambda result: result.to(dtype), results)


OVERRIDES = tuple(
    Override(operator_named(name), "XLA", _in_float32, takes_stock_kernel=True) for name in _OPERATORS.split()
)
