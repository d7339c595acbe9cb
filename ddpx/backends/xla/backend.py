"""The back end that traces each step into one XLA graph."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch_xla
import torch_xla.debug.profiler as profiler
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpx import trace
from ddpx.backend import Backend, Call, Statistics, Step
from ddpx.backends.xla import cpu_kernels, devices
from ddpx.backends.xla.capture.capturer import XlaCapturer
from ddpx.backends.xla.cpu_kernels.call import kernel_failure
from ddpx.backends.xla.devices.base import Device
from ddpx.backends.xla.ops import attention, corrections, products
from ddpx.backends.xla.ops.corrections.value_checks import unchecked_row
from ddpx.backends.xla.runtime import generator, host_call, lazy, live_tensors, pjrt_table
from ddpx.backends.xla.runtime.caching import compile_cache
from ddpx.backends.xla.runtime.reads import DeviceAccess
from ddpx.backends.xla.torch_patches import (
    autocast_regions,
    calls,
    cuda,
    execution,
    generator_objects,
    modules,
    torch_device,
)
from ddpx.backends.xla.transports import functional, xm_routing
from ddpx.backends.xla.transports.base import GraphTransport
from ddpx.backends.xla.transports.gloo import GlooTransport
from ddpx.backends.xla.transports.hlo import HloTransport
from ddpx.capture.observer import torch_internals
from ddpx.capture.runner import Runner
from ddpx.collectives.job import Job
from ddpx.host import threads, watchdog
from ddpx.libraries import generation, safetensors, torch_optim, torchmetrics, transformers
from ddpx.log import log
from ddpx.membership.identity import RankInfo
from ddpx.optim import updates
from ddpx.patches import Changes, Span, patch


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    with autocast_regions.for_any_device(), transformers.capturing.applied():
        yield


@patch("`torch_xla.compile`", Span.RUN, "It applies the patches of a step, and recovers from Ctrl-C")
def _compile(changes: Changes) -> None:
    wrapped = lazy.wrapped_compile(torch_xla.compile, _tracing)
    changes.set(torch_xla, "compile", wrapped)
    changes.set(torch_xla.torch_xla, "compile", wrapped)


@patch("A hook before every optimizer's step", Span.RUN, "torch's own updates change the graph at each step")
def _updates_by_rule(changes: Changes, backend: Backend) -> None:
    def adopt(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if all(map(lazy.on_device, updates.parameters_of(optimizer))):
            updates.by_rule(optimizer, backend)

    changes.enter_context(register_optimizer_step_pre_hook(adopt))


class XlaBackend(Backend):
    name = "xla"
    device = torch.device("xla", 0)
    schedules_collectives = True
    plans_memory = True
    needs_static_program = True
    updates_by_rule = True
    packs_optimizer_state = True
    seeds_by_position = True

    def __init__(self, hardware: Device) -> None:
        self._hardware, self.kind, self.starts_once = hardware, hardware.kind, hardware.has_collectives
        self.host = "cpu" if hardware.runs_graphs else "meta"
        self.access = DeviceAccess()  # Until it starts, nothing passes through one.

    def locate(self, rank_info: RankInfo) -> RankInfo:
        return self._hardware.locate(rank_info)

    def start(self, job: Job) -> GraphTransport:
        rank_info = job.rank_info
        hardware = self._hardware = devices.start(self._hardware, job)
        self.device = lazy.device()
        self.access = access = corrections.install()
        access.launches_need_python = hardware.calls_back or pjrt_table.pads_launches()
        if hardware.has_host_kernels:
            cpu_kernels.kernels.keep()
            access.kernel_failure = kernel_failure
        else:
            products.by_type.keep()
        lazy.keep_scalars_out_of_graphs()
        functional.kernels.keep()

        def group_of(partition: list[list[int]]) -> Any:
            everyone = job.group(range(rank_info.world_size), self)
            return (everyone.subgroup(partition) if partition else everyone).queued()

        if rank_info.world_size > 1:
            xm_routing.routing.keep(rank_info, group_of)
        transport: GraphTransport
        if hardware.has_collectives:
            replica_ids = hardware.replica_ids(group_of([]))
            transport = HloTransport(access, replica_ids, rank_info.rank, shares_faults=True)
        else:
            transport = GlooTransport(
                access, job.channel, lambda why: job.monitor.leave(why, is_failure=True)
            )
        access.has_unlaunched_collectives = transport.has_unlaunched
        access.raise_if_collective_failed = transport.raise_if_failed
        return transport

    def prepare_run(self, run: Changes, rank_info: RankInfo, **options: Any) -> None:
        if self._hardware.runs_graphs and (cache := compile_cache.chosen(options.get("cache_dir"))):
            try:
                self._hardware.route_compiles()
            except OSError as error:
                log.warning(f"The compile cache cannot reach XLA's compiler, and stays unused: {error}.")
            run.set(compile_cache, "current", cache)
        needed = [
            _compile.applied(),
            _updates_by_rule.applied(self),
            generator.following_torch.applied(rank_info.rank),
            live_tensors.tracking.applied(),
            torch_internals.noting_registrations.applied(),
            modules.parameters_keep_identity.applied(self.host),
            watchdog.exit_on_interrupt.applied(lambda: self.access.blocked_since),
            torch_device.device_module.applied(rank_info),
            torch_device.no_autograd_threads.applied(),
            torch_device.real_recomputation.applied(),
            calls.on_this_thread.applied(),
            calls.in_backward.applied(),
            generation.on_the_host.applied(self),
            safetensors.from_the_host.applied(self),
            torch_optim.last_rates_from_groups.applied(),
            torchmetrics.without_reads.applied(),
            torchmetrics.computing_on_the_host.applied(self),
            execution.inference_as_no_grad.applied(),
            generator_objects.for_any_device.applied(),
            transformers.without_hub_kernels.applied(),
        ]
        if self.kind == "gpu" or not torch.cuda.is_available():
            needed.append(cuda.as_xla.applied())
        if self.kind == "cpu":
            needed.append(threads.shared_cores.applied(rank_info.local_world_size))
        if not options.get("cpu_kernels", True):
            needed.append(cpu_kernels.without_kernels.applied())
        if not self._hardware.has_host_kernels or not options.get("cpu_kernels", True):
            needed.append(attention.blockwise.applied())
        for each in needed:
            run.enter_context(each)
        execution.uncompiled(run, rank_info.rank == 0)

    def mesh_type(self) -> str:
        from ddpx.backends.xla.torch_patches import meshes  # DTensor takes a second to import.

        meshes.xla_as_any_device.keep()
        return "xla"

    def runner(self, step: Step) -> Callable[[Call], Any]:
        return Runner(step, XlaCapturer(step, self._hardware, self.access)).run

    @property
    def prefers_host(self) -> bool:
        """Outside a step, each computation on the device would be compiled."""
        return not lazy.in_compiled_step()

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        trace.prevent_replay("computes on the host. Do that outside the step")
        with trace.tracing(None), autocast_regions.for_the_host(), calls.seen(False):
            yield

    def submit(self) -> None:
        if not lazy.in_compiled_step():
            lazy.launch_pending()

    def wait(self) -> None:
        lazy.wait_for_device()
        self.access.check_values()

    @property
    def is_lost(self) -> bool:
        return self.access.kernel_failure() is not None

    holds = staticmethod(lazy.on_device)  # type: ignore[assignment]
    read = staticmethod(lazy.download)
    upload = staticmethod(lazy.upload)
    write = staticmethod(lazy.overwrite)
    is_compiling = staticmethod(lazy.is_compiling)

    @contextlib.contextmanager
    def constants(self) -> Iterator[None]:
        with lazy.fixed_scalars(), calls.seen(False):
            yield

    def split(self, flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Copies, since writing to one view of a buffer would rewrite the whole buffer."""
        parts: Any = torch.split_with_sizes_copy(flat, [math.prod(shape) for shape in shapes])  # type: ignore[func-returns-value]
        return [torch.view_copy(part, shape) for part, shape in zip(parts, shapes, strict=True)]

    def divide(self, dividend: Tensor, divisor: Tensor, spare: Tensor) -> Tensor:
        return dividend / divisor

    def after(self, anchors: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        if not all(map(lazy.on_device, (*anchors, *tensors))):
            return list(tensors)
        if self._hardware.has_host_kernels:
            return host_call.after(anchors, tensors)
        return lazy.behind_barrier([*anchors, *tensors])[len(anchors) :]

    def row_picker(self, index: int) -> Callable[[Tensor], Tensor]:
        # An input, not a constant: XLA's own collectives expect every rank to run the same program.
        (on_device,) = lazy.upload([torch.tensor([index], dtype=torch.int32, device="cpu")])
        on_host = super().row_picker(index)
        return lambda rows: unchecked_row(rows, on_device) if lazy.on_device(rows) else on_host(rows)

    def random_state(self) -> dict[str, Any]:
        return {"device": list(generator.state())}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        if "device" in state:
            generator.restore(generator.State(*state["device"]))

    def seed_at(self, position: int, anew: bool = False) -> None:
        if anew:
            generator.forget_seeding()
        if generator.users_origin() is None:
            lazy.set_seed(position)

    def statistics(self) -> Statistics:
        hits = compile_cache.counts["hits"]
        return Statistics(lazy.compiles() - hits, lazy.compile_seconds(), hits)

    def memory(self) -> dict[str, Any]:
        return self._hardware.memory_stats()

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        profiler.start_trace(str(folder))
        try:
            yield
            lazy.wait_for_device()
        finally:
            profiler.stop_trace()
