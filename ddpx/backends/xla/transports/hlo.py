"""The transport of TPUs and GPUs: XLA's own collectives, as nodes of the graph."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from ddpx import trace
from ddpx.backends.xla.ops import native_ops
from ddpx.backends.xla.runtime import bad_values, lazy
from ddpx.backends.xla.runtime.reads import DeviceAccess
from ddpx.backends.xla.transports.base import GraphTransport
from ddpx.errors import DDPXError
from ddpx.transport import COMBINE, Collective, Members

_TILE, _TILE_WIDTH = 1024, 128
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}
_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)
_REDUCIBLE = (*_BITS, *_NARROW_INTEGERS, torch.int32)


class HloTransport(GraphTransport):
    """`replica_ids[rank]` is XLA's number for that rank. Nothing outside this class sees those numbers.

    Every rank traces the same graph, and learns which one it is from inputs only.
    """

    waits_unseen = overlaps = True

    def __init__(
        self, access: DeviceAccess, replica_ids: Sequence[int], rank: int, shares_faults: bool = False
    ) -> None:
        """With `shares_faults`, each sum also tells all members if one has met a bad value."""
        if sorted(replica_ids) != list(range(len(replica_ids))):
            raise DDPXError(
                f"The ranks drive XLA devices {list(replica_ids)}, which do not make up one job. "
                "Each rank needs a device of its own, and all must belong to one slice."
            )
        self._replica_ids, self._rank, self._shares_faults = list(replica_ids), rank, shares_faults
        # Always true, which the compiler cannot know.
        super().__init__(access, torch.ones(1, dtype=torch.bool, device="cpu"))

    def takes(self, call: Collective, tensor: torch.Tensor, may_queue: bool) -> bool:
        """XLA's replica groups must cover the job and be of one size, and it exchanges equal parts only."""
        is_regular = len(set(map(len, call.members.partition or ()))) == 1 and not call.is_uneven
        return is_regular and super().takes(call, tensor, may_queue)

    def run(self, call: Collective, tensor: torch.Tensor) -> torch.Tensor:
        carry = functools.partial(getattr(self, f"_{call.kind}"), call.members)
        if not (
            self._shares_faults and call.options == ("sum",) and tensor.dtype in _BITS and tensor.numel()
        ):
            return carry(tensor, *call.options)
        # One more element for each result, since a collective of its own would cost each step a wait.
        rows = tensor.detach().reshape(-1, math.prod(call.shape))
        is_faulty = (bad_values.latest()[:1] != 0).to(tensor.dtype)
        total = carry(torch.cat([rows, is_faulty.expand(len(rows), 1)], 1), "sum").reshape(-1)
        bad_values.note_elsewhere(total[-1:] != 0)
        return torch.view_copy(total[:-1], call.shape)

    def _all_reduce(self, members: Members, tensor: torch.Tensor, op: str) -> torch.Tensor:
        if not _xla_reduces(tensor, op):
            return functools.reduce(COMBINE[op], self._all_gather(members, tensor).unbind())
        groups = sorted(map(sorted, self._groups(members)))
        return self._run(lambda flat: native_ops.all_reduce(flat, op, groups), tensor, tensor.shape)

    def _broadcast(self, members: Members, tensor: torch.Tensor, source: int) -> torch.Tensor:
        """A sum of integers to which only the source contributes, since a sum of floats changes bits."""
        bits = native_ops.bitcast(tensor.detach(), _BITS[tensor.dtype]) if tensor.dtype in _BITS else tensor
        if bits.is_floating_point() or bits.is_complex():  # A TPU has no bit pattern for these.
            return self._all_gather(members, tensor)[source].clone()
        (is_source,) = lazy.upload([torch.tensor(members.ranks[source] == self._rank, device="cpu")])
        total = self._all_reduce(members, torch.where(is_source, bits, torch.zeros_like(bits)), "sum")
        return native_ops.bitcast(total, tensor.dtype) if tensor.dtype in _BITS else total

    def _all_gather(self, members: Members, tensor: torch.Tensor) -> torch.Tensor:
        groups, shape = self._groups(members), (len(members.ranks), *tensor.shape)

        def gather(flat: torch.Tensor) -> torch.Tensor:
            parts = native_ops.all_gather(_tiled(flat[None]), groups).view(len(members.ranks), -1)
            return parts[:, : len(flat)].reshape(-1)

        return self._run(gather, tensor, shape)

    def _reduce_scatter(self, members: Members, tensor: torch.Tensor, op: str) -> torch.Tensor:
        groups = self._groups(members)
        if not _xla_reduces(tensor, op) or tensor.dtype == torch.int64:
            rows = self._run(lambda flat: native_ops.all_to_all(flat, groups), tensor, tensor.shape)
            return functools.reduce(COMBINE[op], rows.unbind())

        def scatter(flat: torch.Tensor) -> torch.Tensor:
            parts = flat.view(len(members.ranks), -1)
            return native_ops.reduce_scatter(_tiled(parts), op, groups).view(-1)[: parts.shape[1]]

        return self._run(scatter, tensor, tensor.shape[1:])

    def _all_to_all(self, members: Members, tensor: torch.Tensor, *counts: list[int]) -> torch.Tensor:
        groups = self._groups(members)
        return self._run(lambda flat: native_ops.all_to_all(flat, groups), tensor, tensor.shape)

    def _groups(self, members: Members) -> native_ops.Groups:
        """XLA orders gathered and scattered parts as a group lists its replicas, so here by rank."""
        assert members.partition is not None
        return [[self._replica_ids[rank] for rank in part] for part in members.partition]

    def _run(
        self, collective: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor, shape: Sequence[int]
    ) -> torch.Tensor:
        if tensor.numel() == 0:
            return tensor.new_zeros(tuple(shape))
        flat = tensor.detach().reshape(-1)
        flat = flat.to(torch.int32) if flat.dtype in _NARROW_INTEGERS else flat
        trace.state(self.state, "token")
        token = self.state["token"]
        result = collective(torch.where(token, flat, torch.zeros_like(flat)))
        self.state["token"] = token | (result[:1] == 0)
        result = torch.view_copy(result, tuple(shape))
        return result != 0 if tensor.dtype == torch.bool else result.to(tensor.dtype)


def _tiled(parts: torch.Tensor) -> torch.Tensor:
    """Parts that are not whole tiles make the TPU compiler all-reduce instead, at twice the traffic."""
    return torch.nn.functional.pad(parts, (0, -parts.shape[1] % _TILE)).view(-1, _TILE_WIDTH)


def _xla_reduces(tensor: torch.Tensor, op: str) -> bool:
    """A TPU emulates 64-bit and complex types, and reduces few of them. Those are gathered instead."""
    if tensor.dtype == torch.int64:
        return op == "sum"
    return tensor.dtype in _REDUCIBLE and op in native_ops.REDUCTIONS
