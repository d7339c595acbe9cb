"""Loss scaling for float16, by the rules of torch's `GradScaler`, with no read from the device."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ddpx import trace
from ddpx.collectives import job
from ddpx.errors import DDPXError
from ddpx.optim import updates


class LossScaler:
    """Its `state_dict` is a `GradScaler`'s, so checkpoints pass between the two."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self._on_device: dict[str, Tensor] = {}
        self._is_finite: dict[Optimizer, Tensor] = {}
        self.load_state_dict(state or torch.amp.GradScaler("cpu").state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._settings, self._on_device = dict(state), {}

    def state_dict(self) -> dict[str, Any]:
        read = job.current().backend.read(list(self._on_device.values())) if self._on_device else []
        return self._settings | {
            name: value.item() for name, value in zip(self._on_device, read, strict=True)
        }

    def __reduce__(self) -> Any:
        return LossScaler, (self.state_dict(),)

    def get_scale(self) -> float:
        return self.state_dict()["scale"]

    def is_enabled(self) -> bool:
        return True

    def _tensor(self, name: str) -> Tensor:
        if not self._on_device:  # Uploaded, so that the first step is the same graph as the second.
            for key, dtype in (("scale", torch.float32), ("_growth_tracker", torch.int32)):
                value = torch.tensor(self._settings[key], dtype=dtype, device="cpu")
                (self._on_device[key],) = job.current().backend.upload([value])
        trace.state(self._on_device, name)
        trace.guard("the loss scaler's state", lambda: self._settings)
        return self._on_device[name]

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self._tensor("scale")

    def unscale_(self, optimizer: Optimizer) -> None:
        """Only the first call in each step has an effect."""
        optimizer, backend = getattr(optimizer, "optimizer", optimizer), job.current().backend
        parameters = updates.with_gradients(optimizer)
        if optimizer in self._is_finite or not parameters:
            return
        if any(each.dtype == torch.float16 for each in parameters):
            raise DDPXError("16-mixed needs float32 parameters, and this model has some in float16.")
        if backend.updates_by_rule:
            updates.by_rule(optimizer, backend)
        partition = updates.partition_of(optimizer)
        self._is_finite[optimizer] = partition.are_gradients_finite(parameters)
        partition.multiply_gradients(parameters, self._tensor("scale").reciprocal())

    def step(self, optimizer: Optimizer, **options: Any) -> Any:
        self.unscale_(optimizer)
        if (is_finite := self._is_finite.get(optimizer)) is None:
            return optimizer.step(**options)
        if (update := updates.update_of(optimizer)) is not None:
            update.skip_next_unless(is_finite)
        return optimizer.step(**options) if update is not None or is_finite else None

    def update(self) -> None:
        found, self._is_finite = list(self._is_finite.values()), {}
        if not found:
            return
        settings, scale, streak = self._settings, self._tensor("scale"), self._tensor("_growth_tracker")
        is_finite, backend = torch.stack(found).all(), job.current().backend
        is_due, grown = streak + 1 >= settings["growth_interval"], scale * settings["growth_factor"]
        after_success = torch.where(is_due & grown.isfinite(), grown, scale)
        backend.write(scale, torch.where(is_finite, after_success, scale * settings["backoff_factor"]))
        backend.write(streak, torch.where(is_finite & ~is_due, streak + 1, torch.zeros_like(streak)))
