"""Supply `torch.xla`, the device module that activation checkpointing and DTensor look for."""

import contextlib
import functools
import types
from typing import Any

import torch
import torch.utils.checkpoint

from ddpx.runtime import xla
from ddpx.runtime.placement import Placement


def _get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.tensor([xla.seed()], dtype=torch.uint64)


def _set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    xla.set_seed(int(state.item()))


def _behind_barrier(values: Any) -> list[Any]:
    """Hide from XLA that a recomputation repeats the forward pass, or it keeps the first results instead."""
    values = list(values)
    positions = [
        i for i, value in enumerate(values) if isinstance(value, torch.Tensor) and xla.on_device(value)
    ]
    copies = [values[i].detach().clone() for i in positions]
    if copies:
        xla.optimization_barrier(copies)
    for i, copy in zip(positions, copies, strict=True):
        values[i] = copy.requires_grad_(values[i].requires_grad)
    return values


def _recompute_for_real() -> None:
    checkpoint = torch.utils.checkpoint
    detach_inputs, make_frame = checkpoint.detach_variable, checkpoint._CheckpointFrame.__init__

    @functools.wraps(make_frame)
    def make_frame_with_barrier(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        make_frame(frame, lambda *inputs: recompute(*_behind_barrier(inputs)), *args, **kwargs)

    checkpoint.detach_variable = lambda inputs: tuple(_behind_barrier(detach_inputs(inputs)))
    checkpoint._CheckpointFrame.__init__ = make_frame_with_barrier  # type: ignore[method-assign,assignment]


def install(placement: Placement) -> None:
    module = types.ModuleType("torch.xla")
    vars(module).update(
        _initialized=True,
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: placement.local_world_size,
        device=lambda index: contextlib.nullcontext(),
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
    )
    torch.xla = module  # type: ignore[attr-defined]
    _recompute_for_real()
