"""Hand each of a Trainer's batches to the back end."""

import contextlib
import functools
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import Logger

from ddpx import trace
from ddpx.backend import Call, Replay, Reshaping, Step
from ddpx.collectives import repeats
from ddpx.collectives.group import Group
from ddpx.compile_stats import CompileStats, checkpoints
from ddpx.host import watchdog
from ddpx.lightning.dummy_steps import DummySteps
from ddpx.lightning.internals import Loops, fetching_to
from ddpx.lightning.padding import LengthBuckets
from ddpx.lightning.results import DeferredResults
from ddpx.lightning.uneven_evaluation import UnevenEvaluation
from ddpx.nested import named_leaves
from ddpx.parallel import replicas
from ddpx.parallel.sharding import ShardingStrategy
from ddpx.patches import Changes

__replay_scope__ = "trusted"

_STEP_NAMES = ("training step", "validation step", "test step", "predict step")
_PROGRESS_BAR_SECONDS = 0.5


class Steps:
    def __init__(
        self, loops: Loops, group: Group, stats: CompileStats, replay: Replay, hlo_dir: Path | None
    ) -> None:
        self._loops, self._trainer, self._group, self._stats = loops, loops.trainer, group, stats
        self._module = loops.trainer.lightning_module
        # Like eager dropout, each call of `predict` or `test` draws anew unless it is seeded anew.
        is_seeded = self._trainer.state.fn == "fit" or "PL_GLOBAL_SEED" in os.environ
        draws_anew = group.backend.seeds_by_position and not is_seeded
        self.seed = int(torch.randint(2**62, (), device="cpu")) if draws_anew else torch.initial_seed()
        self._seed_at(anew=True)
        self.before_shared_batch: Callable[[], None] = lambda: None
        self.buckets: LengthBuckets | None = None
        # Set where evaluation has collectives of the layout's own.
        self.sharding: ShardingStrategy | None = None
        self._has_started = False
        self._buffers_may_differ = False
        options: Any = {"roots": {"self": self._module}, "opaque": (pl.Trainer, Logger), "hlo_dir": hlo_dir}
        self._runners = {
            name: group.backend.runner(Step(name=name, stats=stats, replay=replay, **options))
            for name in _STEP_NAMES
        }
        loops.around_optimization(self._train)
        loops.around_accumulation_choice(_guarding_the_answer)
        if group.size > 1:
            self._keep_ranks_in_step()
        self._uneven = UnevenEvaluation(loops, group, stats)
        _note_checkpoints(loops)
        loops.evaluate_without_inference_mode()
        if group.backend.kind == "cpu":
            loops.heed_monitors_without_cpu_stats()
        loops.use_results(functools.partial(DeferredResults, group=group, syncing=self._uneven.logging))
        if (bar := self._trainer.progress_bar_callback) is not None:
            self._bar_metrics: tuple[float, Any] = (0.0, None)
            loops.wrap(bar, "get_metrics", self._metrics_for_bar)

    def _train(
        self, run: Callable[..., Any], arguments: dict[str, Any], batch_idx: int, optimizer: Any
    ) -> Any:
        trainer, loops = self._trainer, self._loops
        is_automatic, is_accumulating = self._module.automatic_optimization, loops.is_accumulating
        is_first = batch_idx % trainer.accumulate_grad_batches == 0

        names = list(arguments)

        def step(given: Mapping[str, Any]) -> Any:
            if is_automatic and is_first and self._group.size > 1:  # When torch's DDP does it.
                replicas.broadcast(replicas.shared_buffers(self._module), self._group)
            before = () if optimizer is None else (given["optimizer"], given["batch_idx"])
            return trace.call(run, *before, OrderedDict((name, given[name]) for name in names))

        self._buffers_may_differ = is_automatic and not is_accumulating
        phase = {
            (True, False): "",
            (True, True): "starts an accumulation",
            (False, True): "accumulates",
            (False, False): "ends an accumulation",
        }[is_first, is_accumulating]
        is_last = trainer.is_last_batch
        device = self._group.backend.device
        inputs = {
            name: fetching_to(device, value) for name, value in arguments.items() if name != "batch_idx"
        }
        self._stats.calls["samples"] += _samples(inputs) * self._group.size
        call = Call(
            function=step,
            arguments=inputs,
            context={"batch_idx": batch_idx, "optimizer": optimizer},
            form=(is_automatic, *names),
            number=trainer.global_step,
            phase=phase,
            why_expected=functools.partial(self._excuse, is_last),
            length_hint=_length_hint(inputs),
        )
        started = time.perf_counter() - self._stats.seconds["compile"]
        output = self._run("training step", call, loops.batches_trained)
        self._stats.seconds["step"] += time.perf_counter() - self._stats.seconds["compile"] - started
        return output

    def start_evaluation(self) -> None:
        self._has_started = True
        if self._buffers_may_differ:
            self._buffers_may_differ = False
            replicas.broadcast(replicas.shared_buffers(self._module), self._group)
        self._uneven.start(is_sharded=self.sharding is not None)

    def start_prediction(self) -> None:
        self._has_started = True

    @functools.cached_property
    def _dummy_steps(self) -> DummySteps | None:
        if self.sharding is None or self._group.size == 1:
            return None
        step = Step(name="step of a rank with no batch", stats=self._stats, roots={})
        return DummySteps(self.sharding, self._group, self._group.backend.runner(step))

    def _keep_ranks_in_step(self) -> None:
        """Though some have fewer batches to evaluate than others, or none."""
        trainer, loops = self._trainer, self._loops

        def around_batch(
            run: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any
        ) -> None:
            # A step that takes an iterator may take from any loader.
            number = loader if iterator is None else 0
            with self._dummy_steps.batch(number) if self._dummy_steps else contextlib.nullcontext():
                run(batch, index, loader, iterator)

        def end_loader(run: Callable[[], None]) -> None:
            if self._dummy_steps:
                self._dummy_steps.end_loader()
            run()

        def end_batches(run: Callable[[], Any]) -> Any:
            if self._dummy_steps:
                self._dummy_steps.end_evaluation()
            if not trainer.predicting:
                self._uneven.finish()
            return run()

        def around_loop(run: Callable[[], Any]) -> Any:
            self._has_started = False
            result = run()
            # Lightning skips the loop on a rank whose loaders are empty.
            if not self._has_started and loops.evaluation_batch_counts():
                self.start_prediction() if trainer.predicting else self.start_evaluation()
                end_batches(lambda: None)
            return result

        evaluating = (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
        for loop in evaluating:
            loops.wrap(loop, "_evaluation_step", around_batch)
            loops.wrap(loop, "_store_dataloader_outputs", end_loader)
        loops.wrap(trainer.predict_loop, "_predict_step", around_batch)
        for each in (*evaluating, trainer.predict_loop):
            loops.wrap(each, "on_run_end", end_batches)
            loops.wrap(each, "run", around_loop)

    def evaluate(self, name: str, step: Callable[..., Any], *args: Any) -> Any:
        """`args` are an iterator, or a batch and then its index and its loader's if the step takes them."""
        batch, indexes = fetching_to(self._group.backend.device, args[0]), args[1:]
        loader = indexes[1] if len(indexes) > 1 else 0
        batch_idx = indexes[0] if indexes else self._loops.evaluation_batch_idx
        remaining = self._loops.evaluation_batch_counts()[loader] - batch_idx - 1
        shared_batches = math.inf if name == "predict step" else self._uneven.shared_batches(loader)
        dummy_steps = self._dummy_steps
        has_idle_ranks = dummy_steps is not None and dummy_steps.has_idle_ranks
        is_shared = batch_idx < shared_batches and not has_idle_ranks
        if name == "validation step" and is_shared and shared_batches < math.inf:
            self.before_shared_batch()
        if isinstance(results := self._loops.active_results, DeferredResults):
            results.can_sync_step = is_shared
        names = ("batch_idx", "dataloader_idx")[: len(indexes)]

        def function(given: Mapping[str, Any]) -> Any:
            with dummy_steps.step() if dummy_steps and has_idle_ranks else contextlib.nullcontext():
                return trace.call(step, given["batch"], *(given[each] for each in names))

        call = Call(
            function=function,
            arguments={"batch": batch, "is_shared": is_shared},
            context=dict(zip(names, indexes, strict=True)),
            form=has_idle_ranks,
            number=self._trainer.global_step,
            phase=f"loader {loader}" if loader else "",
            why_expected=functools.partial(self._excuse, remaining <= 0 or not is_shared),
            length_hint=_length_hint({"batch": batch}),
        )
        return self._run(name, call, self._trainer.global_step, loader, batch_idx)

    def _run(self, name: str, call: Call, *position: int) -> Any:
        watchdog.note_progress()
        results, step = self._loops.active_results, call.function

        def step_with_logs(given: Mapping[str, Any]) -> Any:
            if not isinstance(results, DeferredResults):
                return step(given), []
            with results.capturing() as entries:
                return step(given), entries

        self._seed_at(_STEP_NAMES.index(name), *position)
        call.function = step_with_logs
        with Changes() as changes:
            if repeats.current is not None:  # Comparing shapes on the host would prevent replay.
                changes.set(repeats, "current", None)
            output, entries = self._runners[name](call)
        if entries:
            results.extend(entries)
        return output

    def _excuse(self, is_last: bool, changes: list[Reshaping]) -> str | None:
        buckets = self.buckets.lengths if self.buckets else ()
        if any(new is not None and len(new) != len(old) for old, new in changes):
            return None
        # Samples that come as a list are gone from a short batch.
        sizes = [
            (dim, was, now)
            for old, new in changes
            for dim, (was, now) in enumerate(zip(old, new, strict=True) if new else [(1, 0)])
            if was != now and not (dim and now in buckets)
        ]
        if not sizes:
            return "another bucket"
        rows = self._loops.batch_sizes()
        has_fewer_rows = any(dim == 0 or was in rows for dim, was, _ in sizes)
        is_short = is_last and has_fewer_rows and all(now < was for _, was, now in sizes)
        return "a short last batch" if is_short else None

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

    def _metrics_for_bar(self, get_metrics: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A read waits for the step in flight, so the bar gets new values only as often as eyes need them."""
        read_at, metrics = self._bar_metrics
        is_final = self._trainer.global_step == self._trainer.max_steps
        is_routine = self._trainer.training and not self._trainer.is_last_batch and not is_final
        if not is_routine or time.monotonic() - read_at > _PROGRESS_BAR_SECONDS:
            metrics = get_metrics(*args, **kwargs)
            self._bar_metrics = time.monotonic(), metrics
        return dict(metrics)


def _note_checkpoints(loops: Loops) -> None:
    """So that a failed check of replay can name a good one."""
    strategy = loops.trainer.strategy
    checkpoints.clear()
    loops.wrap(strategy, "save_checkpoint", _noting_the_saved)
    loops.wrap(strategy, "load_checkpoint", _noting_the_loaded)
    loops.wrap(strategy, "remove_checkpoint", _forgetting_the_removed)


def _noting_the_saved(
    save: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any
) -> None:
    save(checkpoint, filepath, *args, **kwargs)
    checkpoints.note(filepath)


def _noting_the_loaded(load: Callable[..., Any], checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoints.note(checkpoint_path)
    return load(checkpoint_path, *args, **kwargs)


def _forgetting_the_removed(remove: Callable[[Any], None], filepath: Any) -> None:
    checkpoints.forget(filepath)
    remove(filepath)


def _guarding_the_answer(should_accumulate: Callable[[], bool]) -> bool:
    """And not all that Lightning reads for it, by which each epoch's last batch would be traced."""
    trace.guard("whether gradients accumulate", should_accumulate)
    with trace.unobserved():
        return should_accumulate()


def _length_hint(arguments: dict[str, Any]) -> str:
    if any(name.endswith('["attention_mask"]') for name in named_leaves(arguments)):
        return "Set DDPXStrategy(pad_to_buckets=True), or pad to a few lengths with ddpx.PaddingCollate"
    return Call.length_hint


def _samples(arguments: dict[str, Any]) -> int:
    tensors = (
        leaf for leaf in named_leaves(arguments).values() if isinstance(leaf, torch.Tensor) and leaf.dim()
    )
    return len(next(tensors, ()))
