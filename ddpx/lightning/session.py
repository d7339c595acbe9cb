"""One call of `fit`, `validate`, `test` or `predict`: what is set up for it, and taken down after it."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch.optim import LBFGS, SparseAdam

from ddpx.collectives.group import Group
from ddpx.collectives.job import Job
from ddpx.compile_stats import CompileStats, checkpoints
from ddpx.errors import DDPXError
from ddpx.libraries import generation
from ddpx.lightning import gradients
from ddpx.lightning.internals import Loops
from ddpx.lightning.options import StrategyOptions
from ddpx.lightning.padding import LengthBuckets
from ddpx.lightning.preemption import Preemption
from ddpx.lightning.report import RunClock
from ddpx.lightning.results import DeferredResults, ProgressBarMetrics
from ddpx.lightning.resume import Resume
from ddpx.lightning.steps import Steps
from ddpx.lightning.uneven_evaluation import UnevenEvaluation
from ddpx.optim import updates
from ddpx.parallel.fsdp import initialization
from ddpx.parallel.model import ParallelModel
from ddpx.parallel.reducer import Reducer
from ddpx.patches import Changes


class Session:
    def __init__(
        self, trainer: pl.Trainer, job: Job, group: Group, options: StrategyOptions, run: Changes
    ) -> None:
        self.trainer, self.job, self.group, self.options = trainer, job, group, options
        self.backend, self.loops = group.backend, Loops(trainer, run)
        self.is_fitting = trainer.state.fn == "fit"
        self.stats = CompileStats(strict=options.strict, is_rank_zero=group.index == 0)
        self.clock = RunClock(self.stats, self.backend, self._folder(options.profile_dir))
        self.model = ParallelModel(trainer.lightning_module, group, options, run)
        self.evaluation = UnevenEvaluation(self.loops, self.model, self.stats)
        hlo_dir = self._folder(options.hlo_dir)
        self.steps = Steps(self.loops, group, self.evaluation, self.stats, options, hlo_dir)
        self.reducer: Reducer | None = None
        self.skipped_before: list[int] = []
        checkpoints.clear()
        self.loops.evaluate_without_inference_mode()
        self.loops.around_fetch(self.clock.start_fetch, self.clock.end_fetch)
        self._set_up_logging()
        self._resume = Resume(self.loops, group) if self.is_fitting else None
        # Only rank 0 need have the files from which Lightning picks "last" or "best".
        self.loops.around_checkpoint_choice(group.broadcast_object)
        self.preemption = Preemption(self.loops, job, group)
        self.steps.before_shared_batch = self.preemption.before_shared_validation_batch

    def _set_up_logging(self) -> None:
        loops = self.loops
        if self.backend.kind == "cpu":
            loops.heed_monitors_without_cpu_stats()
        loops.use_results(
            functools.partial(DeferredResults, group=self.group, syncing=self.evaluation.logging)
        )
        if (bar := self.trainer.progress_bar_callback) is not None:
            loops.wrap(bar, "get_metrics", ProgressBarMetrics())
        loops.publish_training_metrics_lazily()

    def _folder(self, folder: Any) -> Path | None:
        return None if folder is None else Path(folder, f"rank{self.group.index}")

    def building(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which `configure_model` runs."""
        if self.backend.host == "meta":
            return torch.device("meta")
        spec = self.model.spec
        return initialization.sharding_new_parameters(spec) if spec else contextlib.nullcontext()

    def prepare_model(self) -> None:
        if self.is_fitting:
            self.model.checkpoint_activations()
        if lengths := self.options.pad_to_buckets:
            self.steps.buckets = LengthBuckets(lengths, self.trainer.lightning_module)
            self.loops.changes.enter_context(generation.past_padding.applied())

    def prepare_to_train(self) -> None:
        options = self.options
        # A hook may read gradients on one rank alone, which must not start a collective.
        self.reducer = self.model.make_reducer(keep_whole=gradients.are_seen_in_the_step(self.trainer))
        self.loops.changes.callback(self.reducer.close)
        for number, optimizer in enumerate(self.trainer.optimizers):
            name = type(optimizer).__name__
            if self.backend.needs_static_program and isinstance(optimizer, LBFGS | SparseAdam):
                raise DDPXError(f"ddpx does not support {name}, whose step cannot be one graph.")
            if self.backend.updates_by_rule or options.skip_nonfinite:
                updates.by_rule(optimizer, self.backend)
            updates.use_partition(optimizer, self.reducer.sharding, self.backend)
            if options.skip_nonfinite:
                if (update := updates.update_of(optimizer)) is None:
                    raise DDPXError(
                        f"skip_nonfinite works with the optimizers of torch.optim, and not with {name}."
                    )
                update.skip_nonfinite_steps(dict(enumerate(self.skipped_before)).get(number, 0))

    def skipped_steps(self) -> list[int]:
        """For each optimizer that skips steps, how many it has skipped."""
        found = map(updates.update_of, self.trainer.optimizers if self.is_fitting else ())
        return [int(self.backend.read([each.skips["count"]])[0]) for each in found if each and each.skips]

    def report(self) -> dict[str, Any]:
        skipped = sum(self.skipped_steps()) if self.options.skip_nonfinite else None
        return self.clock.report(self.reducer.sharding.buckets if self.reducer else [], skipped)

    def resume_state(self) -> dict[str, Any]:
        """What a checkpoint needs besides Lightning's own state. Every rank calls this."""
        assert self._resume is not None
        return self._resume.section(self.steps.seed) | {"skipped_steps": self.skipped_steps()}

    def resume(self, saved: dict[str, Any], path: str) -> None:
        assert self._resume is not None
        if (seed := self._resume.load(saved, path)) is not None:
            self.steps.seed = seed
        self.skipped_before = saved.get("skipped_steps", [])

    def finish(self) -> dict[str, Any]:
        """Bring metrics and optimizers to the host, and return the `resume_state` for any later save."""
        self.clock.stop_profile()
        self.loops.catch_up_on_metrics()
        state: dict[str, Any] = {}
        optimizers = self.trainer.optimizers if self.reducer else []
        # After an error the loaders may be broken, and asking for their state would hide that error.
        if self.reducer and not self.trainer.interrupted:
            state = self.resume_state()
        for optimizer in optimizers:
            if (update := updates.update_of(optimizer)) is not None:
                update.release(optimizer)
        if self.model.fsdp is not None:
            self.model.fsdp.leave_device(optimizers)
        return state
