"""torch's in-place operators on lists, such as `_foreach_mul_`.

On XLA they would compute every result from the old values, even where two tensors share memory, and autograd
would not notice their writes. The CPU's kernels are loops over the ordinary operators, so those run instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils import _foreach_utils

from ddpx.backends.xla.runtime.overrides import Override, operator_named
from ddpx.patches import Changes

_IN_PLACE = [
    operator_named(name.removeprefix("aten::"))
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("aten::_foreach_") and name.partition(".")[0].endswith("_")
]


def _one_by_one(loop: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    loop(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def allow_in_torch(changes: Changes) -> None:
    """`clip_grad_norm_` would refuse `foreach=True`, and miss the CPU's kernels for whole lists."""
    changes.wrap(
        _foreach_utils, "_get_foreach_kernels_supported_devices", lambda stock: lambda: [*stock(), "xla"]
    )


OVERRIDES = tuple(
    Override(each, "AutogradXLA", partial(_one_by_one, torch.library.get_kernel(each, "CPU").call_boxed))
    for each in _IN_PLACE
)
