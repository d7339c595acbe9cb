"""The `torch.distributed` backend "ddpx", for the device's tensors and the CPU's alike."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ddpx.collectives import job, repeats
from ddpx.collectives.channel import describe
from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.padding import pad
from ddpx.patches import Changes, Span, patch
from ddpx.wrapper_tensor import WrapperTensor

NAME = "ddpx"
Tensors = list[torch.Tensor]


def op_name(op: Any) -> str:
    """`sum` for `dist.ReduceOp.SUM`, and so on."""
    return op.lower() if isinstance(op, str) else getattr(op, "op", op).name.lower()


def _done(outputs: Tensors, results: Sequence[torch.Tensor] = ()) -> Any:
    """Write `results` into `outputs`, and return finished work: the device's own order is the only wait."""
    for output, result in zip(outputs, results, strict=True):
        if (output.numel(), output.dtype) != (result.numel(), result.dtype):
            raise DDPXError(
                f"A collective's result is {describe(result)}, but its output is {describe(output)}."
            )
        values = result if result.shape == output.shape else result.reshape(output.shape)
        if isinstance(output, WrapperTensor):
            output.detach().copy_(values)
        else:
            job.current().backend.write(output, values)
    future: torch.futures.Future[Tensors] = torch.futures.Future()
    future.set_result(outputs)
    return c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A sharded tensor, or an entry of optimizer state, takes part with its whole value."""
    return tensor.detach().clone() if isinstance(tensor, WrapperTensor) else tensor


def blocks(tensor: torch.Tensor, count: int, call: str) -> torch.Tensor:
    """`tensor` as `count` equal runs of rows."""
    if tensor.dim() == 0 or len(tensor) % count:
        raise DDPXError(f"{call}: the rows of {describe(tensor)} do not divide among {count} ranks.")
    return tensor.detach().reshape(count, len(tensor) // count, *tensor.shape[1:])


def exchange_rows(
    group: Group, tensor: torch.Tensor, sent: Sequence[int], received: Sequence[int]
) -> torch.Tensor:
    """`all_to_all_single` with counts of rows for, and from, each rank."""
    if len(sent) != group.size or len(received) != group.size or sum(sent) != len(tensor):
        raise DDPXError(
            f"all_to_all_single: splits {list(sent)} do not fit {describe(tensor)} on {group.size} ranks."
        )
    row = math.prod(tensor.shape[1:])
    flat = group.exchange(tensor.detach().flatten(), [n * row for n in sent], [n * row for n in received])
    return flat.view(sum(received), *tensor.shape[1:])


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: Group, timeout: float | None = None) -> None:
        super().__init__(group.index, group.size)  # type: ignore[call-arg,arg-type]
        self._ranks, self._timeout = group.ranks, timeout

    @property
    def group(self) -> Group:
        """Looked up at each call, since the job may have changed its back end."""
        group = job.current().group(self._ranks)
        return replace(group, members=replace(group.members, timeout=self._timeout))

    def getBackendName(self) -> str:
        return NAME

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> str:
        return self._name

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Any:  # type: ignore[override]
        op = op_name(getattr(opts, "reduceOp", opts or "sum"))
        return _done(tensors, [self.group.all_reduce(_plain(tensor), op) for tensor in tensors])

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def reduce(self, tensors: Tensors, opts: Any) -> Any:  # type: ignore[override]
        results = [self.group.all_reduce(_plain(tensor), op_name(opts.reduceOp)) for tensor in tensors]
        return _done(tensors, results) if self.group.index == opts.rootRank else _done([])

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:  # type: ignore[override]
        return _done(tensors, [self.group.broadcast(_plain(tensor), opts.rootRank) for tensor in tensors])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Any:  # type: ignore[override]
        (parts,), (tensor,) = outputs, inputs
        shapes = [tuple(part.shape) for part in parts]
        if len(parts) == self.group.size and set(shapes) == {tuple(tensor.shape)}:
            repeats.resize_outputs(parts, tensor, rows := self.group.all_gather(tensor))
            return _done(parts, rows.unbind())
        label = f"all_gather of {tensor.dtype} into {shapes}"
        # A rank whose own part is wrong makes a call that cannot match, so that every rank hears of it.
        if len(parts) != self.group.size or parts[self.group.index].numel() != tensor.numel():
            self.group.barrier(f"all_gather of {describe(tensor)} into {shapes}")
            raise DDPXError(f"all_gather: {describe(tensor)} does not fit the outputs {shapes}.")
        longest = max(part.numel() for part in parts)
        rows = self.group.all_gather(pad(tensor.detach().flatten(), 0, longest), label)
        return _done(parts, [row[: part.numel()] for row, part in zip(rows, parts, strict=True)])

    def _allgather_base(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Any:
        repeats.resize_outputs([output], input, rows := self.group.all_gather(input))
        return _done([output], [rows])

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        return _done(outputs, [self.group.all_gather(tensor) for tensor in inputs])

    def _gather(self, tensor: torch.Tensor, root: int) -> torch.Tensor:
        return self.group.all_gather(_plain(tensor), f"gather(to {root}) of {describe(tensor)}")

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:  # type: ignore[override]
        rows = self._gather(inputs[0], opts.rootRank)
        return _done(outputs[0], rows.unbind()) if self.group.index == opts.rootRank else _done([])

    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Any:
        rows = self._gather(input, opts.rootRank)
        return _done([output], [rows]) if self.group.index == opts.rootRank else _done([])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:  # type: ignore[override]
        (output,), group = outputs, self.group
        parts = inputs[0] if group.index == opts.rootRank else [torch.zeros_like(output)] * group.size
        return _done(outputs, [group.broadcast(torch.stack(parts).detach(), opts.rootRank)[group.index]])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:  # type: ignore[override]
        if len(inputs[0]) != self.group.size or len({part.shape for part in inputs[0]}) != 1:
            raise DDPXError(f"reduce_scatter needs {self.group.size} inputs of one shape.")
        return _done(
            outputs, [self.group.reduce_scatter(torch.stack(inputs[0]).detach(), op_name(opts.reduceOp))]
        )

    def _reduce_scatter_base(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Any:  # type: ignore[override]
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:  # type: ignore[override]
        rows = [blocks(tensor, self.group.size, "reduce_scatter_tensor") for tensor in inputs]
        return _done(outputs, [self.group.reduce_scatter(each, op_name(opts.reduceOp)) for each in rows])

    def alltoall_base(  # type: ignore[override]
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        received: list[int],
        sent: list[int],
        opts: Any = None,
    ) -> Any:
        size = self.group.size
        if not sent and not received:
            return _done([output], [self.group.all_to_all(blocks(input, size, "all_to_all_single"))])
        sent, received = sent or [len(input) // size] * size, received or [len(output) // size] * size
        return _done([output], [exchange_rows(self.group, input, sent, received)])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:  # type: ignore[override]
        flat, received = torch.cat([part.detach().flatten() for part in inputs]), [p.numel() for p in outputs]
        arrived = exchange_rows(self.group, flat, [part.numel() for part in inputs], received)
        return _done(outputs, arrived.split(received))

    def barrier(self, opts: Any = None) -> Any:
        self.group.barrier()
        return _done([])

    # Their names in later versions of torch.
    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise DDPXError(
            "ddpx does not carry point-to-point or coalesced calls. "
            "For CPU tensors, make a group with dist.new_group(backend='gloo')."
        )

    send = recv = recv_anysource = allgather_coalesced = _start_coalescing = _refuse


def group_of(process_group: Any = None) -> Group:
    """The ddpx group behind a `torch.distributed` group, or behind the default one."""
    if process_group is None:
        return job.current().world
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise DDPXError(f"Rank {job.current().rank_info.rank} is not a member of the given group.")
    if isinstance(process_group, ProcessGroup):
        return process_group.group
    return job.current().group(dist.get_process_group_ranks(process_group))


def members(process_group: Any, everyone: Group) -> Group:
    """As `group_of`, for a caller whose world may be less than the job: a Trainer with one replica."""
    is_default = process_group is None or process_group is dist.group.WORLD
    return everyone if is_default else group_of(process_group)


def _create(options: Any, _: Any) -> ProcessGroup:
    # Only its identity, in the frame of torch's that calls this, tells the default from a chosen 30 minutes.
    is_default = sys._getframe(1).f_locals["timeout"] is dist.constants.default_pg_timeout
    if not is_default and options.timeout.total_seconds() <= 0:
        raise DDPXError(f"A group's timeout must be positive, not {options.timeout}.")
    group = job.current().group(options.global_ranks_in_group or range(options.group_size))
    return ProcessGroup(group, None if is_default else options.timeout.total_seconds())


@patch(
    "The default process group, in a job of several ranks",
    Span.PROCESS,
    "As after DDP, code that follows a run may go on using `torch.distributed`",
)
def _for_the_job(changes: Changes, size: int) -> None:
    changes.callback(_destroy, size)


@patch(
    "The default process group, in a job of one",
    Span.RUN,
    "Code written for DDP calls `torch.distributed`. Lightning's own strategies would take it for theirs",
)
def _for_the_run(changes: Changes) -> None:
    changes.callback(_destroy, 1)


def _is_default() -> bool:
    return dist.is_initialized() and dist.get_backend() == NAME


def _destroy(size: int) -> None:
    if _is_default() and dist.get_world_size() == size:
        dist.destroy_process_group()


def make_default(run: Changes) -> None:
    """Make ddpx's process group the default one, again if the user has destroyed it since the last run."""
    current = job.current()
    rank, size = current.rank_info.rank, current.rank_info.world_size
    if size == 1:
        run.enter_context(_for_the_run.applied())
    else:
        _for_the_job.keep(size)
    if _is_default() and dist.get_world_size() == size:
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    if NAME not in dist.Backend.backend_list:
        defaults = dict(dist.Backend.default_device_backend_map)
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda", "xla"])
        # Registering also makes a backend the default for its devices.
        dist.Backend.default_device_backend_map.update(defaults)
    store = dist.PrefixStore("c10d", current.meeting.store)
    excepthook = sys.excepthook
    dist.init_process_group(NAME, store=store, rank=rank, world_size=size)
    if size == 1:  # torch prefixes tracebacks with the rank from here on, once more for each new group.
        sys.excepthook = excepthook
