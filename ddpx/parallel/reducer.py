"""Average gradients across ranks, bucket by bucket, inside the graph."""

import torch
from torch import nn

from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.parallel.buckets import pack, plan_buckets, unpack
from ddpx.parallel.zero import Sharding


class Reducer:
    """A collective needs only its own bucket and the one before, so XLA may start it during backward."""

    def __init__(
        self,
        module: nn.Module,
        group: Group,
        bucket_cap_mb: float,
        find_unused_parameters: bool = False,
        compression: torch.dtype | None = None,
    ) -> None:
        self.group = group
        self.parameters = dict(module.named_parameters())
        self.plan = plan_buckets(self.parameters.items(), bucket_cap_mb)
        self.buckets = [[self.parameters[name] for name in bucket.names] for bucket in self.plan]
        self.sharding: Sharding | None = None
        self._find_unused_parameters = find_unused_parameters
        self._compression = compression

    def shard(self, group_size: int | None) -> Sharding:
        """Turn ZeRO on, for the parameters that are later added to the sharding."""
        if self.sharding is None:
            self.sharding = Sharding(self.group, group_size, self.buckets)
        elif self.sharding.size != (group_size or self.group.size):
            raise DDPXError(f"This model is already sharded over groups of {self.sharding.size} ranks.")
        return self.sharding

    def reduce(self, whole_gradients: bool = False) -> None:
        """Call after a backward pass. Under ZeRO a rank gets only its shards, unless `whole_gradients`."""
        if self.group.size == 1:
            return
        self._account_for_unused()
        sharded = self.sharding.parameters if self.sharding and not whole_gradients else ()
        for bucket in self.buckets:
            members = [
                parameter for parameter in bucket if parameter.requires_grad and parameter.grad is not None
            ]
            if whole := [parameter for parameter in members if parameter not in sharded]:
                self._all_reduce(whole)
            if self.sharding and len(whole) < len(members):
                self.sharding.reduce_scatter([p for p in members if p in sharded], self._compression)

    def _all_reduce(self, parameters: list[nn.Parameter]) -> None:
        flat = pack([parameter.grad for parameter in parameters])  # type: ignore[misc]
        total = self.group.lazy().all_reduce(flat.to(self._compression or flat.dtype))
        size = flat.new_full((), self.group.size)  # A Python number would be an input for each gradient.
        # Divide after unpacking, where XLA fuses it into whatever reads each gradient.
        for parameter, gradient in zip(parameters, unpack(total, [p.shape for p in parameters]), strict=True):
            parameter.grad = gradient.to(flat.dtype) / size

    def _account_for_unused(self) -> None:
        trained = [
            (name, parameter) for name, parameter in self.parameters.items() if parameter.requires_grad
        ]
        has_gradient = [parameter.grad is not None for _, parameter in trained]
        if self._find_unused_parameters:
            # Which parameters a step uses is known once it is traced, so this runs on the host.
            anywhere = self.group.all_reduce(torch.tensor(has_gradient, device="cpu"), "max").tolist()
            for (_, parameter), here, somewhere in zip(trained, has_gradient, anywhere, strict=True):
                if somewhere and not here:
                    parameter.grad = torch.zeros_like(parameter)
        elif unused := [name for (name, _), used in zip(trained, has_gradient, strict=True) if not used]:
            listed = ", ".join(unused[:5]) + (f" and {len(unused) - 5} more" if len(unused) > 5 else "")
            raise DDPXError(
                f"On rank {self.group.rank}, the loss did not use {listed}. "
                "If that is meant, set find_unused_parameters=True, or freeze them."
            )
