"""The eager back end with capture: it records a real step, and replays that with none of its Python."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpx.backend import Backend, Call, Statistics, Step
from ddpx.backends.native.capture import running, self_test
from ddpx.backends.native.capture.capturer import NativeCapturer
from ddpx.backends.native.capture.cuda_graphs import Driver, Pool
from ddpx.backends.native.capture.runtime import Runtime
from ddpx.backends.native.cuda import CudaDriver, Uploader
from ddpx.backends.native.eager import EagerBackend
from ddpx.capture.observer import torch_internals
from ddpx.capture.runner import Runner
from ddpx.collectives.job import Job
from ddpx.host import heap
from ddpx.libraries import torch_compile, torch_optim, torchmetrics
from ddpx.log import log
from ddpx.membership.identity import RankInfo
from ddpx.optim import updates
from ddpx.patches import Changes, Span, patch
from ddpx.transport import Transport


@patch(
    "A hook before an optimizer's step, in a native step",
    Span.RUN,
    "torch's own updates read their step count, and put the learning rate into the graph",
)
def _updates_by_rule(changes: Changes, backend: Backend) -> None:
    def adopt(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if running.current() is not None and updates.update_of(optimizer) is None:
            parameters = updates.parameters_of(optimizer)
            if all(backend.holds(each) and not getattr(each.grad, "is_sparse", False) for each in parameters):
                updates.by_rule(optimizer, backend)

    changes.enter_context(register_optimizer_step_pre_hook(adopt))


def _runs_as_written() -> bool:
    return (step := running.current()) is not None and step.meets_compiled_code()


class NativeBackend(EagerBackend):
    name = "native"
    updates_by_rule = True

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.runtime = Runtime(self.device, self.upload)

    def start(self, job: Job) -> Transport:
        transport = super().start(job)
        self.runtime.device = self.device
        if self.kind == "gpu":
            self.prefetch = Uploader(self.device)
            self.use_graphs(CudaDriver(self.device))
        return transport

    def use_graphs(self, driver: Driver) -> None:
        if (failure := self_test.failure(driver, self.device)) is None:
            self.runtime.pool = Pool(driver)
        else:
            log.warning(f"Steps are replayed without CUDA graphs, since a test of them failed: {failure}.")

    def prepare_run(self, run: Changes, rank_info: RankInfo, **options: Any) -> None:
        super().prepare_run(run, rank_info, **options)
        if options.get("compile"):
            from ddpx.backends.native.capture import inductor

            inductor.require_compiler(self.device)
        for each in (
            _updates_by_rule.applied(self),
            running.noting_backward_passes.applied(),
            torch_internals.noting_registrations.applied(),
            torch_optim.last_rates_from_groups.applied(),
            torchmetrics.without_reads.applied(),
        ):
            run.enter_context(each)
        if self.kind == "cpu":
            run.enter_context(heap.untrimmed.applied())
        torch_compile.run_as_written(run, _runs_as_written)

    def runner(self, step: Step) -> Callable[[Call], Any]:
        return Runner(step, NativeCapturer(step, self.runtime)).run

    def read(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.runtime.run_checks()
        return super().read(tensors)

    def wait(self) -> None:
        super().wait()
        self.runtime.run_checks()

    def statistics(self) -> Statistics:
        return self.runtime.statistics

    def is_compiling(self) -> bool:
        return self.runtime.is_compiling
