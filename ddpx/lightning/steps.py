"""Hand each of a Trainer's batches to the back end."""

import functools
import inspect
import math
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DistributedSampler

from ddpx import trace
from ddpx.backend import Call, Step
from ddpx.collectives.group import Group
from ddpx.journal import Journal
from ddpx.lightning.internals import Loops
from ddpx.lightning.loaders import TrainingLoaders
from ddpx.lightning.progress import BatchIndex, watched_trainers
from ddpx.lightning.results import DeferredResults
from ddpx.nested import named_leaves
from ddpx.parallel import replicas

_HOOKS_INSIDE_THE_STEP = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_STEP_NAMES = ("training step", "validation step", "test step", "predict step")
_PROGRESS_BAR_SECONDS = 0.5


def hook_inside_the_step(trainer: pl.Trainer) -> str | None:
    """A callback's hook that runs during the training step, if there is one."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for hook in _HOOKS_INSIDE_THE_STEP:
            if is_overridden(hook, callback, pl.Callback):
                return f"{type(callback).__name__}.{hook}"
    return None


class Steps:
    def __init__(
        self, loops: Loops, group: Group, journal: Journal, replay: bool, hlo_dir: Path | None
    ) -> None:
        self._loops, self._trainer, self._group, self._journal = loops, loops.trainer, group, journal
        self._loaders = TrainingLoaders(loops)
        self._module = loops.trainer.lightning_module
        # Like eager dropout, each call of `predict` or `test` draws anew unless it is seeded anew.
        is_seeded = self._trainer.state.fn == "fit" or "PL_GLOBAL_SEED" in os.environ
        draws_anew = group.backend.compiles and not is_seeded
        self.seed = int(torch.randint(2**62, (), device="cpu")) if draws_anew else torch.initial_seed()
        self._seed_at(anew=True)
        self._index = BatchIndex if replay else int
        self.before_shared_batch: Callable[[], None] = lambda: None
        self._buffers_may_differ = False
        self._shared_batches: list[float] = []
        self._callback_hook = hook_inside_the_step(self._trainer)
        options: Any = {"roots": {"self": self._module}, "opaque": (pl.Trainer, Logger), "hlo_dir": hlo_dir}
        # The end of each epoch and of the run is checked anyway.
        options["replays_before_first_check"] = 64
        self._runners = {
            name: group.backend.runner(Step(name=name, journal=journal, replay=replay, **options))
            for name in _STEP_NAMES
        }
        if replay:
            loops.changes.enter_context(watched_trainers.applied())
        loops.around_optimization(self._train)
        loops.around_sampler_choice(self._without_repeats)
        loops.evaluate_without_inference_mode()
        loops.use_results(functools.partial(DeferredResults, group=group))
        if (bar := self._trainer.progress_bar_callback) is not None:
            self._bar_metrics: tuple[float, Any] = (0.0, None)
            loops.wrap(bar, "get_metrics", self._metrics_for_bar)

    def _train(self, run: Callable[[int], Any], arguments: dict[str, Any], batch_idx: int) -> Any:
        trainer, loops = self._trainer, self._loops
        is_automatic, is_accumulating = self._module.automatic_optimization, loops.is_accumulating
        is_first = batch_idx % trainer.accumulate_grad_batches == 0

        def step() -> Any:
            trace.guard(
                "a Trainer setting", lambda: (trainer.accumulate_grad_batches, trainer.gradient_clip_val)
            )
            if self._callback_hook:
                trace.prevent_replay(f"calls {self._callback_hook}")
            counts = [
                (tracker, name, getattr(tracker, name)) for tracker, name in loops.optimization_counters()
            ]
            if is_automatic and is_first:  # When torch's DDP does it.
                replicas.broadcast(list(self._module.buffers()), self._group)
            output = run(self._index(batch_idx))
            steps = [(tracker, name, getattr(tracker, name) - count) for tracker, name, count in counts]
            trace.on_replay(functools.partial(_advance, steps))
            return output

        self._buffers_may_differ = is_automatic and not is_accumulating
        phase = {
            (True, False): "",
            (True, True): "starts an accumulation",
            (False, True): "accumulates",
            (False, False): "ends an accumulation",
        }[is_first, is_accumulating]
        is_last = trainer.is_last_batch
        # A short batch has a recording of its own, so the one before it is the last chance for a check.
        is_at_an_end = (
            is_last
            or self._loaders.next_batch_is_short_and_last
            or trainer.global_step + 1 == trainer.max_steps
        )
        inputs = {name: value for name, value in arguments.items() if name != "batch_idx"}
        self._journal.calls["samples"] += _samples(inputs) * self._group.size
        call = Call(
            function=step,
            arguments=inputs,
            number=trainer.global_step,
            phase=phase,
            shape_excuse="a short last batch" if is_last else None,
            must_trace=batch_idx == 0 or is_at_an_end,
        )
        started = time.perf_counter() - self._journal.seconds["compile"]
        output = self._run("training step", call, loops.batches_trained)
        self._journal.seconds["step"] += time.perf_counter() - self._journal.seconds["compile"] - started
        return output

    def start_evaluation(self) -> None:
        if self._buffers_may_differ:
            self._buffers_may_differ = False
            replicas.broadcast(list(self._module.buffers()), self._group)
        counts = self._group.gather_objects(self._loops.evaluation_batch_counts(), "starting to evaluate")
        self._shared_batches = [min(of_loader) for of_loader in zip(*counts, strict=False)]

    def evaluate(self, name: str, step: Callable[..., Any], *args: Any) -> Any:
        """`args` are a batch, then its index and its loader's if the user's step takes them."""
        batch, *indexes = args
        loader = indexes[1] if len(indexes) > 1 else 0
        batch_idx = indexes[0] if indexes else self._loops.evaluation_batch_idx
        remaining = self._loops.evaluation_batch_counts()[loader] - batch_idx - 1
        is_shared = name == "predict step" or batch_idx < self._shared_batches[loader]
        if name == "validation step" and batch_idx < self._shared_batches[loader] < math.inf:
            self.before_shared_batch()
        if isinstance(results := self._loops.active_results, DeferredResults):
            results.can_sync_step = is_shared
        call = Call(
            function=lambda: step(batch, *map(self._index, indexes[:1]), *indexes[1:]),
            arguments={"batch": batch, "is_shared": is_shared},
            number=self._trainer.global_step,
            phase=f"loader {loader}" if loader else "",
            shape_excuse="a short last batch" if remaining == 0 or not is_shared else None,
            must_trace=batch_idx == 0 or remaining <= 1,
        )
        return self._run(name, call, self._trainer.global_step, loader, batch_idx)

    def _run(self, name: str, call: Call, *position: int) -> Any:
        results, step = self._loops.active_results, call.function

        def step_with_logs() -> Any:
            if not isinstance(results, DeferredResults):
                return step(), []
            with results.capturing() as entries:
                return step(), entries

        self._seed_at(_STEP_NAMES.index(name), *position)
        call.function = step_with_logs
        output, entries = self._runners[name](call)
        if entries:
            results.extend(entries)
        return output

    def seed_batch_hooks(self) -> None:
        """For random ops before the step, such as augmentation in `on_after_batch_transfer`."""
        loops = self._loops
        position = () if self._trainer.training else (loops.evaluation_batch_idx,)
        self._seed_at(len(_STEP_NAMES), loops.batches_trained + 1, *(index + 1 for index in position))

    def _seed_at(self, *position: int, anew: bool = False) -> None:
        """From the position alone, so that a resumed run draws what the unbroken one did.

        Once a hook or a step has seeded torch, the draws follow from that instead, as they do in eager.
        """
        self._group.backend.seed_at(hash((self.seed, self._group.rank, *position)), anew)

    def _without_repeats(
        self, choose: Callable[..., Any], loader: Any, shuffle: bool, mode: Any = None
    ) -> Any:
        """Lightning's sampler pads every rank's share to one length, and so counts some samples twice."""
        if mode in (None, RunningStage.TRAINING, RunningStage.PREDICTING):
            return choose(loader, shuffle, mode)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `DistributedSampler`")
            sampler = choose(loader, shuffle, mode)
        if sampler is loader.sampler or not isinstance(sampler, DistributedSampler):
            return sampler
        if sampler.total_size > len(sampler.dataset) and _gathers_by_itself(self._module):  # type: ignore[arg-type]
            self._journal.say_once(
                "As under DDP, evaluation repeats a few samples, because self.all_gather needs equal shares. "
                "With ddpx.all_gather_uneven in its place, each sample counts once."
            )
        else:
            sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
            sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
        return sampler

    def _metrics_for_bar(self, get_metrics: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A read waits for the step in flight, so the bar gets new values only as often as eyes need them."""
        read_at, metrics = self._bar_metrics
        is_final = self._trainer.global_step == self._trainer.max_steps
        is_routine = self._trainer.training and not self._trainer.is_last_batch and not is_final
        if not is_routine or time.monotonic() - read_at > _PROGRESS_BAR_SECONDS:
            metrics = get_metrics(*args, **kwargs)
            self._bar_metrics = time.monotonic(), metrics
        return dict(metrics)


def _gathers_by_itself(module: pl.LightningModule) -> bool:
    """Whether a method of the user's, other than `training_step`, calls `all_gather`."""
    methods = inspect.getmembers_static(type(module), inspect.isfunction)
    codes = [
        inspect.unwrap(method).__code__
        for name, method in methods
        if name not in ("training_step", "all_gather")
    ]
    nested = [constant for code in codes for constant in code.co_consts if inspect.iscode(constant)]
    return any("all_gather" in code.co_names for code in (*codes, *nested))


def _advance(steps: list[tuple[Any, str, int]]) -> None:
    for tracker, name, count in steps:
        setattr(tracker, name, getattr(tracker, name) + count)


def _samples(arguments: dict[str, Any]) -> int:
    tensors = (
        leaf for leaf in named_leaves(arguments).values() if isinstance(leaf, torch.Tensor) and leaf.dim()
    )
    return len(next(tensors, ()))
