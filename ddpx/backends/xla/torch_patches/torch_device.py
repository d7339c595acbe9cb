"""What autograd and activation checkpointing expect of a device."""

import contextlib
import functools
import types
from typing import Any

import torch
import torch.utils.checkpoint

from ddpx.backends.xla.runtime import generator, lazy
from ddpx.membership.identity import RankInfo
from ddpx.patches import Changes, Span, patch


def _get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.tensor([lazy.seed()], dtype=torch.uint64)


def _set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    generator.restore(generator.state()._replace(seed=int(state.item())))


def _behind_barrier(values: Any) -> list[Any]:
    """Hide from XLA that a recomputation repeats the forward pass, or it keeps the first results instead."""
    values = list(values)
    positions = [
        i for i, value in enumerate(values) if isinstance(value, torch.Tensor) and lazy.on_device(value)
    ]
    for i, copy in zip(positions, lazy.behind_barrier([values[i] for i in positions]), strict=True):
        values[i] = copy.requires_grad_(values[i].requires_grad)
    return values


@patch("A barrier in `torch.utils.checkpoint`", Span.RUN, "XLA would keep what is meant to be recomputed")
def real_recomputation(changes: Changes) -> None:
    checkpoint = torch.utils.checkpoint
    detach_inputs, make_frame = checkpoint.detach_variable, checkpoint._CheckpointFrame.__init__

    @functools.wraps(make_frame)
    def make_frame_with_barrier(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        make_frame(frame, lambda *inputs: recompute(*_behind_barrier(inputs)), *args, **kwargs)

    changes.set(checkpoint, "detach_variable", lambda inputs: tuple(_behind_barrier(detach_inputs(inputs))))
    changes.set(checkpoint._CheckpointFrame, "__init__", make_frame_with_barrier)


@patch(
    "Backward on the calling thread",
    Span.RUN,
    "Autograd counts its device threads once, and after a backward pass on the CPU has none for XLA",
    per_thread=True,
)
def no_autograd_threads(changes: Changes) -> None:
    changes.enter_context(torch.autograd.set_multithreading_enabled(False))


@patch("`torch.xla`", Span.RUN, "Activation checkpointing and DTensor look for a device's module")
def device_module(changes: Changes, rank_info: RankInfo) -> None:
    module = types.ModuleType("torch.xla")
    vars(module).update(
        _initialized=True,
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: rank_info.local_world_size,
        device=lambda index: contextlib.nullcontext(),
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
    )
    changes.set(torch, "xla", module)
