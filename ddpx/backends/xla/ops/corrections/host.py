"""The cure for all that torch_xla's kernels cannot do: eager PyTorch computes it on the host.

That causes a graph break and is reported as a fallback. But it is right, and bad arguments get eager's
own error.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.overrides import Override, operator_named, with_tensors
from ddpx.errors import DDPXError

aten = torch.ops.aten
_CPU = torch.device("cpu")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These are the way to the host themselves, or are right for any tensor and are most of the calls in a trace.
_LEFT_ALONE = _names("""
    _copy_from _copy_from_and_resize _local_scalar_dense _propagate_xla_data _to_copy _to_cpu _unsafe_view
    _conj_copy alias alias_copy as_strided as_strided_ clone copy copy_ detach_copy diagonal empty
    empty_strided expand expand_copy lift lift_fresh new_empty_strided permute permute_copy resize_ select
    select_copy set_ slice slice_copy t t_copy transpose_copy unsqueeze_copy view view_as_complex_copy
    view_as_real_copy view_copy zero_ add mul sub neg full where mm bmm
""")
# Most of torch_xla's kernels were written for real numbers, and drop or mistype an imaginary part without
# a word. These are right, by `scripts/operators`.
_RIGHT_FOR_COMPLEX = _names("""
    addmm as_strided_copy as_strided_scatter cat constant_pad_nd cumsum diagonal_backward diagonal_copy
    diagonal_scatter fill_ flip index index_select masked_fill narrow_copy repeat roll rsub
    select_backward select_scatter slice_backward slice_scatter split_copy split_with_sizes_copy
    squeeze_copy stack sum tril triu unbind_copy
""")
_RIGHT_WHEN_EMPTY = _names("index index_put_ _index_put_impl_ slice_backward slice_scatter")
_NOT_FOR_BOOLEANS = _names(
    "acos acosh asinh atan atanh cos cosh erf exp expm1 isnan reciprocal rsqrt sigmoid sin sinh sqrt tan tanh"
)
_NOT_FOR_SCALARS = _names("masked_scatter")
# SVD mixes up a batch's dimensions, `slogdet` keeps nothing for its gradient, and `mvlgamma` aborts.
_NEVER_RIGHT = _names("_linalg_svd _linalg_slogdet mvlgamma")


def _fetch(name: str, tensors: list[Tensor]) -> list[Tensor]:
    """An empty tensor needs no read, and so causes no graph break."""
    full = [tensor for tensor in tensors if tensor.numel()]
    if full:
        lazy.count_fallback(name)
    read = iter(aten._to_cpu(full) if full else [])
    return [
        next(read) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for tensor in tensors
    ]


def on_host(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """What torch_xla does for an operator that it has no kernel for. For kernels at the key `XLA`."""
    leaves, structure = pytree.tree_flatten((with_tensors(operator, args), kwargs))
    remote = [leaf for leaf in leaves if isinstance(leaf, Tensor) and lazy.on_device(leaf)]
    copies = dict(zip(map(id, remote), _fetch(operator._schema.name, remote), strict=True))
    moved = [_CPU if isinstance(leaf, torch.device) else copies.get(id(leaf), leaf) for leaf in leaves]
    host_args, host_kwargs = pytree.tree_unflatten(moved, structure)
    result = operator(*host_args, **host_kwargs)
    written = {
        id(copies[id(tensor)]): aten._copy_from_and_resize(copies[id(tensor)], tensor)
        for tensor in _written(operator, args, kwargs)
    }
    return pytree.tree_map_only(
        Tensor, lambda each: written[id(each)] if id(each) in written else each.to(lazy.device()), result
    )


def _written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for position, parameter in enumerate(operator._schema.arguments):
        if parameter.is_write:
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            yield from (leaf for leaf in pytree.tree_leaves(value) if leaf is not None)


def _types(values: Iterable[Any], found: set[Any]) -> set[Any]:
    for value in values:
        if isinstance(value, Tensor):
            found.add(value.dtype)
        elif isinstance(value, list):
            _types(value, found)
        elif isinstance(value, torch.dtype | complex):
            found.add(torch.complex64 if isinstance(value, complex) else value)
    return found


def _kernel_can(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    types = _types((*args, *kwargs.values()), set())
    if name not in _RIGHT_FOR_COMPLEX and (torch.complex64 in types or torch.complex128 in types):
        return False
    if name in _NOT_FOR_BOOLEANS and torch.bool in types:
        return False
    if name in _NEVER_RIGHT or (name in _NOT_FOR_SCALARS and args[0].dim() == 0):
        return False
    # An empty tensor fails only when its graph is compiled, if it does not abort.
    return name in _RIGHT_WHEN_EMPTY or all(value.numel() for value in args if isinstance(value, Tensor))


def _or_on_host(operator: Any, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _kernel_can(name, args, kwargs):
        try:
            return stock(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            is_misplaced = any(isinstance(value, Tensor) and value.is_cpu and value.dim() for value in args)
            if isinstance(error, DDPXError) or is_misplaced:
                raise
    return on_host(operator, *args, **kwargs)


def _overrides() -> Iterator[Override]:
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("XLA"):
        namespace, _, rest = full_name.partition("::")
        name = rest.partition(".")[0]
        if namespace == "aten" and name not in _LEFT_ALONE:
            operator = operator_named(rest)
            kernel = partial(_or_on_host, operator, name)
            yield Override(operator, "XLA", kernel, takes_stock_kernel=True)


OVERRIDES = tuple(_overrides())
