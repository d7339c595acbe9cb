"""The part of the strategy that joins a job and talks to its other ranks."""

import os
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only

from ddpx.collectives import autograd, backend, job
from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.runtime import xla
from ddpx.runtime.placement import Placement

T = TypeVar("T")


class RankedStrategy(ParallelStrategy):
    is_distributed = True
    num_nodes = 1
    # None until this process has joined, which in a notebook it never does.
    _group: Group | None = None

    @property
    def root_device(self) -> torch.device:
        return torch.device("xla", 0)

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def global_rank(self) -> int:
        return self._group.index if self._group else super().global_rank

    @property
    def local_rank(self) -> int:
        return super().local_rank if self.num_processes > 1 else 0

    @property
    def node_rank(self) -> int:
        # A compose file gives RANK, where Lightning looks for NODE_RANK.
        is_unsaid = (
            isinstance(self.cluster_environment, LightningEnvironment) and "NODE_RANK" not in os.environ
        )
        if is_unsaid and os.environ.get("RANK", "").isdigit():
            counts_hosts = os.environ.get("WORLD_SIZE") == str(self.num_nodes)
            stride = 1 if counts_hosts else self.num_processes
            return int(os.environ["RANK"]) // stride if self.num_nodes > 1 else 0
        return super().node_rank

    @property
    def world_size(self) -> int:
        return self._group.size if self._group else super().world_size

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        assert self.cluster_environment is not None
        self.cluster_environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
        self.cluster_environment.set_world_size(self.num_nodes * self.num_processes)
        joined = job.current_or_none()
        rank = joined.placement.rank if joined and joined.world.size > 1 else self.global_rank
        rank_zero_only.rank = rank  # type: ignore[attr-defined]

    def placement(self) -> Placement:
        """Where the Trainer's arguments and the environment put this process."""
        environment = self.cluster_environment
        assert environment is not None
        # With LOCAL_RANK, this is a script being run again, which may use one replica before it uses several.
        is_settled = job.current_or_none() is not None or "LOCAL_RANK" in os.environ
        if environment.world_size() == 1 and (is_settled or os.environ.get("WORLD_SIZE", "1") == "1"):
            return Placement()
        if isinstance(environment, LightningEnvironment):
            if (size := os.environ.get("WORLD_SIZE")) not in (
                None,
                str(environment.world_size()),
                str(self.num_nodes),
            ):
                raise DDPXError(
                    f"WORLD_SIZE={size} contradicts devices={self.num_processes} "
                    f"and num_nodes={self.num_nodes}."
                )
            if self.num_nodes == 1 and "LOCAL_RANK" not in os.environ and os.environ.get("RANK", "0") != "0":
                raise DDPXError(
                    f"RANK={os.environ['RANK']} contradicts num_nodes=1, where this process starts the other "
                    f"ranks. For one replica a host, pass devices=1 and num_nodes={environment.world_size()}."
                )
            if self.num_nodes > 1 and (
                lacking := [n for n in ("MASTER_ADDR", "MASTER_PORT") if n not in os.environ]
            ):
                raise DDPXError(
                    f"num_nodes={self.num_nodes}, but the environment lacks {', '.join(lacking)}."
                )
            if self.num_nodes > 1 and not {"NODE_RANK", "GROUP_RANK", "RANK"} & os.environ.keys():
                raise DDPXError(f"num_nodes={self.num_nodes}, but the environment lacks NODE_RANK.")
        return Placement(
            rank=environment.global_rank(),
            world_size=environment.world_size(),
            local_rank=self.local_rank,
            local_world_size=self.num_processes,
            address=environment.main_address,
            port=environment.main_port,
        )

    def barrier(self, name: str | None = None) -> None:
        if self._group:
            self._group.barrier(f"barrier({name})" if name else "barrier")

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._group.broadcast_object(obj, src) if self._group else obj

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """In place, as in DDP. Outside a step a scalar returns on the host, where it compiles nothing."""
        if not isinstance(tensor, torch.Tensor) or (members := self._members(group)) is None:
            return tensor
        op = backend.op_name(reduce_op or "sum").replace("mean", "avg")
        values = xla.download([tensor])[0] if tensor.dim() == 0 and not xla.in_compiled_step() else tensor
        if op == "avg" and not tensor.is_floating_point():
            return members.all_reduce(values) / members.size
        result = members.all_reduce(values, op)
        xla.overwrite(tensor, result)
        return tensor if xla.on_device(result) else result

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        vote = torch.tensor(bool(decision), device="cpu")
        return bool(self._group.all_reduce(vote, "min" if all else "max") if self._group else vote)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        if (members := self._members(group)) is None:
            return tensor
        return autograd.all_gather(tensor, members) if sync_grads else members.all_gather(tensor)

    def _members(self, group: Any) -> Group | None:
        return self._group and backend.members(group, self._group)
