"""The transport of TPUs and GPUs: XLA's own collectives, as nodes of the graph."""

import functools
from collections.abc import Callable, Sequence

import torch

from ddpx.collectives.transport import COMBINE, Members, Transport
from ddpx.errors import DDPXError
from ddpx.runtime import native_ops, trace, xla

_TILE, _TILE_WIDTH = 1024, 128
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}
_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)
_REDUCIBLE = (*_BITS, *_NARROW_INTEGERS, torch.int32)


class NativeTransport(Transport):
    """`replica_ids[rank]` is XLA's number for that rank. Nothing outside this class sees those numbers.

    Every rank traces the same graph, and learns which one it is from inputs only. Each call depends on
    a token from the one before, so XLA can neither reorder calls nor drop one whose result is unused.
    """

    carries_uneven_exchange = False

    def __init__(self, replica_ids: Sequence[int], rank: int) -> None:
        if sorted(replica_ids) != list(range(len(replica_ids))):
            raise DDPXError(
                f"The ranks drive XLA devices {list(replica_ids)}, which do not make up one job. "
                "Each rank needs a device of its own, and all must belong to one slice."
            )
        self._replica_ids, self._rank = list(replica_ids), rank
        # Always true, which the compiler cannot know.
        self.state = {"token": xla.upload([torch.ones(1, dtype=torch.bool, device="cpu")])[0]}

    def carries(self, members: Members) -> bool:
        """XLA's replica groups must cover the job and be of one size."""
        return members.partition is not None and len(set(map(len, members.partition))) == 1

    def has_unlaunched(self) -> bool:
        return xla.pending([self.state["token"]])[0]

    def all_reduce(self, label: str, members: Members, tensor: torch.Tensor, op: str) -> torch.Tensor:
        if not _xla_reduces(tensor, op):
            return functools.reduce(COMBINE[op], self.all_gather(label, members, tensor).unbind())
        groups = sorted(map(sorted, self._groups(members)))
        return self._run(lambda flat: native_ops.all_reduce(flat, op, groups), tensor, tensor.shape)

    def broadcast(self, label: str, members: Members, tensor: torch.Tensor, source: int) -> torch.Tensor:
        """A sum of integers to which only the source contributes, since a sum of floats changes bits."""
        bits = native_ops.bitcast(tensor.detach(), _BITS[tensor.dtype]) if tensor.dtype in _BITS else tensor
        if bits.is_floating_point() or bits.is_complex():  # A TPU has no bit pattern for these.
            return self.all_gather(label, members, tensor)[source].clone()
        (is_source,) = xla.upload([torch.tensor(members.ranks[source] == self._rank, device="cpu")])
        total = self.all_reduce(label, members, torch.where(is_source, bits, torch.zeros_like(bits)), "sum")
        return native_ops.bitcast(total, tensor.dtype) if tensor.dtype in _BITS else total

    def all_gather(self, label: str, members: Members, tensor: torch.Tensor) -> torch.Tensor:
        groups, shape = self._groups(members), (len(members.ranks), *tensor.shape)

        def gather(flat: torch.Tensor) -> torch.Tensor:
            parts = native_ops.all_gather(_tiled(flat[None]), groups).view(len(members.ranks), -1)
            return parts[:, : len(flat)].reshape(-1)

        return self._run(gather, tensor, shape)

    def reduce_scatter(self, label: str, members: Members, tensor: torch.Tensor, op: str) -> torch.Tensor:
        groups = self._groups(members)
        if not _xla_reduces(tensor, op) or tensor.dtype == torch.int64:
            rows = self._run(lambda flat: native_ops.all_to_all(flat, groups), tensor, tensor.shape)
            return functools.reduce(COMBINE[op], rows.unbind())

        def scatter(flat: torch.Tensor) -> torch.Tensor:
            parts = flat.view(len(members.ranks), -1)
            return native_ops.reduce_scatter(_tiled(parts), op, groups).view(-1)[: parts.shape[1]]

        return self._run(scatter, tensor, tensor.shape[1:])

    def all_to_all(
        self, label: str, members: Members, tensor: torch.Tensor, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        if len({*sent, *received}) > 1:
            raise DDPXError(f"{label}: XLA exchanges equal parts only, not {sent} for {received}.")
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
