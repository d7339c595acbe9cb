"""How parameters, gradients and optimizer state lie across ranks. Here, each rank holds all of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ddpx import trace
from ddpx.collectives.group import Group
from ddpx.errors import DDPXError, listed
from ddpx.optim.partition import ParameterPartition
from ddpx.parallel import replicas
from ddpx.parallel.buckets import Buffers, pack, plan_buckets

# The numbers of the buckets that changed on some rank after they left, and a bucket's own number.
Staleness = tuple[set[int], int] | None
# It packs gradients and starts their collective, and returns what waits for the total.
Send = Callable[[list[torch.Tensor]], Callable[[], torch.Tensor]]


def _send_again(
    total: torch.Tensor, send: Send, gradients: list[torch.Tensor], stale: set[int], own: int
) -> None:
    if own in stale:
        total.copy_(send(gradients)())


def begin_sending(send: Send, parameters: list[nn.Parameter]) -> Callable[[Staleness], torch.Tensor]:
    """A replay may be the first to hear that another rank's bucket is stale, so a host call resends it."""

    def gradients() -> list[Any]:
        return [parameter.grad for parameter in parameters]

    wait = send(gradients())

    def finish(staleness: Staleness) -> torch.Tensor:
        total = wait()
        if staleness is not None:
            trace.host_call(_send_again, total, send, gradients(), *staleness, writes=[total])
        return total

    return finish


class ShardingStrategy(ParameterPartition):
    """Replication, and the base class of the strategies that shard.

    The `Reducer` has it average each bucket. An optimizer's update uses it as its `ParameterPartition`.
    """

    def __init__(
        self,
        module: nn.Module,
        group: Group,
        bucket_cap_mb: float,
        find_unused_parameters: bool = False,
        compression: torch.dtype | None = None,
    ) -> None:
        if sparse := [name for name, each in module.named_modules() if getattr(each, "sparse", 0) is True]:
            raise DDPXError(
                f"{sparse[0]} has sparse=True, and ddpx has no sparse gradients. Set sparse=False."
            )
        self.group, self.backend = group, group.backend
        self.parameters = replicas.averaged_parameters(module)
        ignored = replicas.ignored_names(module)
        # The parameters whose values may differ from rank to rank, with their names.
        self.ignored = {
            parameter: name
            for name, parameter in module.named_parameters()
            if name in ignored or name not in self.parameters
        }
        self.plan = plan_buckets(self.parameters.items(), bucket_cap_mb)
        self.buckets = [[self.parameters[name] for name in bucket.names] for bucket in self.plan]
        self.find_unused_parameters, self.compression = find_unused_parameters, compression
        self._buffers = None if self.backend.plans_memory else Buffers(len(self.plan))

    def are_gradients_finite(self, parameters: Sequence[nn.Parameter]) -> torch.Tensor:
        """An ignored parameter's gradient is each rank's own, and yet all must skip the same steps."""
        are_finite = super().are_gradients_finite(parameters)
        return self.group.queued().all_reduce((~are_finite).int()) == 0 if self.ignored else are_finite

    def begin_reducing(
        self, parameters: list[nn.Parameter], in_background: bool, keep_whole: bool
    ) -> Callable[[Staleness], None]:
        """Start to average the gradients of one bucket, and return a function that finishes the job.

        With `keep_whole`, every rank gets all of each gradient, whatever the strategy.
        """
        total = begin_sending(functools.partial(self._all_reduce, in_background), parameters)

        def finish(staleness: Staleness) -> None:
            flat, dtype = total(staleness), parameters[0].dtype
            # A Python number would be an input for each gradient.
            size = flat.new_full((), self.group.size, dtype=dtype)
            # Divide after splitting, where a compiler fuses it into whatever reads each gradient.
            parts = self.backend.split(flat, [parameter.shape for parameter in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                assert parameter.grad is not None
                parameter.grad = self.backend.divide(part.to(dtype), size, parameter.grad)
            if self._buffers is not None:
                self._buffers.give_back(flat)

        return finish

    def _all_reduce(self, in_background: bool, gradients: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
        buffers = self._buffers
        flat = buffers.pack(gradients, self.compression) if buffers else pack(gradients)
        return self.group.queued().begin_reducing(
            "all_reduce", flat.to(self.compression or flat.dtype), "sum", in_background, bool(buffers)
        )

    def account_for_unused(self) -> None:
        """Call after a backward pass. All ranks then have gradients for the same parameters."""
        trained = [
            (name, parameter) for name, parameter in self.parameters.items() if parameter.requires_grad
        ]
        has_gradient = [parameter.grad is not None for _, parameter in trained]
        if self.find_unused_parameters:
            # Which parameters a step uses is known once it is traced, so this runs on the host.
            trace.prevent_replay("has find_unused_parameters on. Freeze the unused parameters instead")
            anywhere = self.group.all_reduce(torch.tensor(has_gradient, device="cpu"), "max").tolist()
            for (_, parameter), here, somewhere in zip(trained, has_gradient, anywhere, strict=True):
                if somewhere and not here:
                    parameter.grad = torch.zeros_like(parameter)
        elif unused := [name for (name, _), used in zip(trained, has_gradient, strict=True) if not used]:
            raise DDPXError(
                f"On rank {self.group.rank}, the loss did not use {listed(unused, 5)}. "
                "If that is meant, set find_unused_parameters=True, or freeze them."
            )
