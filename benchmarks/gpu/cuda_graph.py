"""The limit: a hand-written loop whose whole update is one CUDA graph, with no guard and no framework."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.fitting import LOG_EVERY
from benchmarks.gpu.job import CLIP_NORM, Job
from benchmarks.workloads import decay

# Real steps before the capture. Compiles, autotuning and the optimizer's new state must not fall in it.
_UNCAPTURED_STEPS = 3


def _use_side_stream() -> None:
    """A capture cannot use the default stream, and autograd remembers the stream of the earlier steps."""
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())


def _captured(update: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        update()
    return graph.replay


class _NoHostValues(TorchDispatchMode):
    """Stands in for a capture in a rehearsal. It refuses what would break one: a read, or an upload."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket in (torch.ops.aten._local_scalar_dense, torch.ops.aten.lift_fresh):
            raise RuntimeError(f"A CUDA graph cannot hold {operator}.")
        return operator(*args, **kwargs or {})


def train(job: Job, *, is_compiled: bool = False) -> None:
    device, accumulate = job.device_type, job.workload.accumulate
    job.build_no_masks()
    job.model.to(device)
    job.use_channels_last()
    if device == "cuda":
        _use_side_stream()
    model = job.compiled("default") if is_compiled else job.model
    parameters, batches = job.trained_parameters(), iter(job.batches)
    optimizer = job.workload.optimizer(parameters, fused=True)
    (group,) = optimizer.param_groups
    first_rate = group["lr"]
    # A graph would keep a Python number for ever, so the rate is a tensor.
    group["lr"] = rate = torch.tensor(first_rate, device=device)
    if "capturable" in group:
        group["capturable"] = True
    example = next(iter(job.batches))
    slots = [[torch.empty_like(tensor, device=device) for tensor in example] for _ in range(accumulate)]
    last_loss = torch.zeros((), device=device)

    def update() -> None:
        for slot in slots:
            with torch.autocast(device, torch.bfloat16, cache_enabled=False):
                loss = model(*slot)
            (loss / accumulate).backward()
        last_loss.copy_(loss.detach())
        torch.nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()  # Replays write their gradients to the same place in the graph's own pool.

    run = update
    for step in range(1, len(job.batches) // accumulate):
        for slot in slots:
            for fixed, tensor in zip(slot, next(batches), strict=True):
                fixed.copy_(tensor, non_blocking=True)
        rate.fill_(first_rate * decay(step - 1))
        is_checked = device == "cpu" and step > _UNCAPTURED_STEPS and not is_compiled
        with _NoHostValues() if is_checked else contextlib.nullcontext():
            run()
        if step == _UNCAPTURED_STEPS and device == "cuda":
            run = _captured(update)
        if step % LOG_EVERY == 0:
            job.stopwatch.losses[step] = last_loss.item()
        job.stopwatch.after(step)
