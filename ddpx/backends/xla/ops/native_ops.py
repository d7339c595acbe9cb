"""XLA's own collective ops, along the first dimension, with `groups` in replica ids.

No layout is pinned, since XLA refuses a graph that mixes pinned collectives with unpinned ones. Ranks
that run one program agree on layouts anyway, and a flat array has only one.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_op_registry as registry

from ddpx.backends.xla.ops import hlo_proto

Groups = list[list[int]]

_xla = torch_xla._XLAC
# Taken now: `xm_routing` later replaces these bindings with calls that lead back here.
_all_gather = _xla._xla_all_gather
_reduce_scatter, _all_to_all = _xla._xla_reduce_scatter, _xla._xla_all_to_all
REDUCTIONS = {"sum": "sum", "product": "mul", "min": "min", "max": "max"}
_TYPES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int32: "s32",
    torch.int16: "s16",
    torch.int64: "s64",
}
# Some lowerings leave a wider type in the graph than torch believes.
_cast = registry.register("ddpx_cast", lambda value, target: value.cast(target))


@contextlib.contextmanager
def _fresh_token() -> Iterator[Any]:
    """torch_xla's token outlives any launch but `sync`, and would bring old collectives into a new graph."""
    device = _xla._xla_get_default_device()
    _xla._set_all_reduce_token(device, None)
    try:
        yield _xla._get_all_reduce_token(device)
    finally:
        _xla._set_all_reduce_token(device, None)


@functools.cache
def _all_reduce(dtype: str, length: int, op: str, groups: tuple[tuple[int, ...], ...]) -> Any:
    return xb.computation_from_module_proto("all_reduce", hlo_proto.all_reduce(dtype, length, op, groups))


def all_reduce(flat: torch.Tensor, op: str, groups: Groups) -> torch.Tensor:
    dtype = _TYPES[flat.dtype]
    computation = _all_reduce(dtype, len(flat), op, tuple(map(tuple, groups)))
    return _xla._xla_user_computation("xla::ddpx_all_reduce", [_cast(flat, target=dtype)], computation)[0]


def all_gather(tensor: torch.Tensor, groups: Groups) -> torch.Tensor:
    with _fresh_token():
        return _all_gather(tensor, 0, len(groups[0]), groups, False, None, None)


def reduce_scatter(tensor: torch.Tensor, op: str, groups: Groups) -> torch.Tensor:
    with _fresh_token() as token:
        return _reduce_scatter(
            REDUCTIONS[op], tensor, token, 1.0, 0, len(groups[0]), groups, False, None, None
        )[0]


def all_to_all(tensor: torch.Tensor, groups: Groups) -> torch.Tensor:
    with _fresh_token() as token:
        return _all_to_all(tensor, token, 0, 0, len(groups[0]), groups, False)[0]


def _build_bitcast(value: xb.Op, source: str, target: str) -> xb.Op:
    return value.cast(source).bitcast(target)


_bitcast = registry.register("ddpx_bitcast", _build_bitcast)


def bitcast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.view(dtype)` for two types of one width, which torch_xla does not lower."""
    return _bitcast(tensor, source=_TYPES[tensor.dtype], target=_TYPES[dtype])


def replica_id() -> int:
    """The place of this process's device among all the job's, which XLA sorts by hardware id."""
    return _xla._xla_get_default_device_ordinal()


def device_counts() -> tuple[int, int]:
    """How many devices XLA sees: in this process, and in the whole job."""
    return _xla._xla_num_devices(), len(_xla._xla_get_all_devices())
