"""The part of the strategy that joins a job and talks to its other ranks."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only

from ddpx.backend import Backend
from ddpx.backends import registry
from ddpx.collectives import autograd, job, process_group
from ddpx.collectives.group import Group
from ddpx.lightning.options import StrategyOptions
from ddpx.membership import identity
from ddpx.membership.identity import RankInfo
from ddpx.parallel.fsdp.shard_spec import check_group_size

T = TypeVar("T")


# Fabric has a `ParallelStrategy` of its own, with the same members.
_Parallel = ParallelStrategy if TYPE_CHECKING else object


class Ranks(_Parallel):  # type: ignore[valid-type,misc]
    is_distributed = True
    _num_nodes = 1
    options: StrategyOptions
    last_report: dict[str, Any]
    # None until this process has joined, which in a notebook it never does.
    _group: Group | None = None

    @property
    def has_joined(self) -> bool:
        return self._group is not None

    @property
    def root_device(self) -> torch.device:
        if self._group:
            return self._group.backend.device
        return self.parallel_devices[0] if self.parallel_devices else torch.device("cpu")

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
    def num_nodes(self) -> int:
        """Joining may reveal more hosts than the Trainer was told of, as on a TPU pod."""
        given = vars(self).get("num_nodes", self._num_nodes)  # Fabric sets the latter.
        return self._group.size // self.num_processes if self._group else given

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self.__dict__["num_nodes"] = count

    @property
    def node_rank(self) -> int:
        if self._group:
            return self._group.index // self.num_processes
        # A compose file gives RANK, where Lightning looks for NODE_RANK.
        is_plain = isinstance(self.cluster_environment, LightningEnvironment)
        derived = identity.node_rank_from_rank(self.num_processes, self.num_nodes) if is_plain else None
        return super().node_rank if derived is None else derived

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
        rank = joined.rank_info.rank if joined and joined.world.size > 1 else self.global_rank
        rank_zero_only.rank = rank  # type: ignore[attr-defined]

    def rank_info(self) -> RankInfo:
        """Where the Trainer's arguments and the environment put this process."""
        environment = self.cluster_environment
        assert environment is not None
        # With LOCAL_RANK, this is a script being run again, which may use one replica before it uses several.
        is_settled = job.current_or_none() is not None or identity.has_local_rank()
        if environment.world_size() == 1 and (is_settled or identity.is_alone()):
            return RankInfo()
        if isinstance(environment, LightningEnvironment):
            identity.check_layout(self.num_processes, self.num_nodes)
        return RankInfo(
            rank=environment.global_rank(),
            world_size=environment.world_size(),
            local_rank=self.local_rank,
            local_world_size=self.num_processes,
            address=environment.main_address,
            port=environment.main_port,
        )

    def check_group_sizes(self) -> None:
        """Called before joining and after. A TPU pod's size is known only then."""
        if self._group or self.accelerator.kind != "tpu":
            for name in ("zero_group_size", "fsdp_group_size"):
                check_group_size(name, getattr(self.options, name), self.world_size)

    def prepare_to_launch(self) -> None:
        registry.check(self.accelerator.backend, vars(self.options))  # By now `auto` has been decided.
        # Lightning got the devices from the accelerator's class, which knows no back end.
        if (kind := registry.device_type(self.accelerator.backend, self.accelerator.kind)) != "cpu":
            self.parallel_devices = [torch.device(kind, index) for index in range(self.num_processes)]
        self.check_group_sizes()

    def prepare_to_join(self) -> tuple[RankInfo, Backend]:
        reset_seed()
        self._group = None
        self.set_world_ranks()
        return self.rank_info(), registry.create(self.accelerator.backend, self.accelerator.kind)

    def barrier(self, name: str | None = None) -> None:
        if self._group:
            self._group.barrier(f"barrier({name})" if name else "barrier")

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._group.broadcast_object(obj, src) if self._group else obj

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """In place, as in DDP. A scalar returns on the host where the back end prefers that."""
        if not isinstance(tensor, torch.Tensor) or (members := self._members(group)) is None:
            return tensor
        op = process_group.op_name(reduce_op or "sum").replace("mean", "avg")
        backend = members.backend
        values = backend.read([tensor])[0] if tensor.dim() == 0 and backend.prefers_host else tensor
        if op == "avg" and not tensor.is_floating_point():
            return members.all_reduce(values) / members.size
        result = members.all_reduce(values, op)
        backend.write(tensor, result)
        return tensor if backend.holds(result) else result

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        vote = torch.tensor(bool(decision), device="cpu")
        return bool(self._group.all_reduce(vote, "min" if all else "max") if self._group else vote)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        if (members := self._members(group)) is None:
            return tensor
        return autograd.all_gather(tensor, members) if sync_grads else members.all_gather(tensor)

    def _members(self, group: Any) -> Group | None:
        return self._group and process_group.members(group, self._group)
