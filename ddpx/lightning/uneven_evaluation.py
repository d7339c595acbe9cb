"""Evaluate each sample once, where DDP repeats some to give all ranks as many.

The sampler's padding is removed, so ranks differ in their last batch alone. Before it, the ranks whose batch
is short or missing wait to hear whether the user's collectives need it whole, and only then repeat samples.
A gather that comes after the batches is evened out by `collectives/repeats.py`.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import BatchSampler, DistributedSampler

from ddpx.collectives import repeats
from ddpx.collectives.group import watching
from ddpx.compile_stats import CompileStats
from ddpx.lightning.dummy_steps import DummySteps
from ddpx.lightning.internals import Loops
from ddpx.parallel import replicas
from ddpx.parallel.model import ParallelModel
from ddpx.patches import Changes

__replay_scope__ = "trusted"

# The attribute that marks a sampler whose padding was removed. It may serve a later run too.
_PADDED = "padded_size"
_REPEATS = (
    "As under DDP, evaluation repeats a few samples, because its collectives need equal shares. "
    "With torchmetrics, or ddpx.all_gather_uneven at the epoch's end, each sample counts once."
)
_REPEATED_ENTRIES = (
    "The ranks evaluated unequal shares, so this all_gather repeats a few entries, as DDP repeats samples. "
    "With torchmetrics, or ddpx.all_gather_uneven, each counts once."
)


def _is_plain(loader: Any) -> bool:
    return type(getattr(loader, "batch_sampler", None)) is BatchSampler


def _padded_indexes(sampler: Any) -> list[Any]:
    with Changes() as changes:
        changes.set(sampler, "total_size", size := getattr(sampler, _PADDED))
        changes.set(sampler, "num_samples", size // sampler.num_replicas)
        return list(sampler)


def _batch_as_under_ddp(loader: Any, index: int) -> Any:
    rows = loader.batch_sampler.batch_size
    indexes = _padded_indexes(loader.sampler)[index * rows : (index + 1) * rows]
    with Changes() as changes, torch.random.fork_rng(devices=[]):  # A new iterator draws a seed.
        changes.set(loader.batch_sampler, "sampler", indexes)
        return next(iter(loader))


class UnevenEvaluation:
    """Keeps the ranks in step through an evaluation or prediction, though some have fewer batches or none."""

    def __init__(self, loops: Loops, model: ParallelModel, stats: CompileStats) -> None:
        self._loops, self._trainer, self._model, self._stats = loops, loops.trainer, model, stats
        group = self._group = model.group
        self.dummy_steps = DummySteps(loops, model, stats) if model.spec and group.size > 1 else None
        # Whether training has changed the buffers since they were last copied from the first rank.
        self.buffers_may_differ = False
        self._has_started = False
        # For each loader, the batches that each rank has.
        self._counts: list[tuple[float, ...]] = []
        # The shapes of the user's collectives in this loader's batches. None for one that takes any.
        self._shapes: set[tuple[int, ...] | None] = set()
        self._vote: Callable[[], Any] | None = None
        self._is_logging = False
        # For each loader so far, this rank's samples and batches, and whether its padding was removed.
        self._evaluated: dict[int, tuple[int, int, bool]] = {}
        loops.around_sampler_choice(self._without_repeats)
        loops.changes.callback(setattr, repeats, "current", None)
        if group.size > 1:
            loops.around_evaluation(self._run_loop, self._finish)
            loops.around_evaluation_batch(self._evaluate)

    def start(self) -> None:
        self._has_started = True
        if self._trainer.predicting:
            return
        self._evaluated, repeats.current = {}, None
        counts = self._group.gather_objects(self._loops.evaluation_batch_counts(), "starting to evaluate")
        self._counts = list(zip(*counts, strict=False))

    def _share_buffers(self) -> None:
        """Just before the first batch, as DDP does, since a hook may swap averaged weights in until then."""
        if self.buffers_may_differ and not self._trainer.predicting:
            self.buffers_may_differ = False
            replicas.broadcast(replicas.shared_buffers(self._model.module), self._group)

    def _run_loop(self, run: Callable[[], Any]) -> Any:
        self._has_started = False
        result = run()
        # Lightning skips the loop on a rank whose loaders are empty.
        if not self._has_started and self._loops.evaluation_batch_counts():
            self.start()
            self._finish()
        return result

    def _finish(self) -> None:
        """Runs after this rank's last batch."""
        self._share_buffers()  # If it had none.
        if self.dummy_steps:
            self.dummy_steps.end_evaluation()
        if self._trainer.predicting or not any(is_unpadded for *_, is_unpadded in self._evaluated.values()):
            return
        by_rank = self._group.gather_objects(self._evaluated, "counting the evaluated samples")
        samples, batches = (
            [tuple(own.get(loader, (0, 0))[unit] for own in by_rank) for loader in range(len(self._counts))]
            for unit in (0, 1)
        )
        possibilities = [samples, *([each] for each in samples), batches, *([each] for each in batches)]
        on_repeat = functools.partial(self._stats.say_once, _REPEATED_ENTRIES)
        repeats.current = repeats.UnevenCounts(self._group.ranks, possibilities, on_repeat)

    def shared_batches(self, loader: int) -> float:
        """How many batches of this loader every rank has."""
        return math.inf if self._trainer.predicting else min(self._counts[loader])

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Around a collective of `self.log`, which needs no equal batches."""
        with Changes() as changes:
            changes.set(self, "_is_logging", True)
            yield

    def _without_repeats(
        self, choose: Callable[..., Any], loader: Any, shuffle: bool, mode: Any = None
    ) -> Any:
        if mode in (None, RunningStage.TRAINING, RunningStage.PREDICTING):
            return choose(loader, shuffle, mode)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `DistributedSampler`")
            sampler = choose(loader, shuffle, mode)
        if sampler is loader.sampler or not isinstance(sampler, DistributedSampler):
            return sampler
        size, module = len(sampler.dataset), self._trainer.lightning_module  # type: ignore[arg-type]
        if size == sampler.total_size:
            return sampler
        step = module.test_step if mode == RunningStage.TESTING else module.validation_step
        takes_iterator = is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
        limit = getattr(self._trainer, f"limit_{mode.dataloader_prefix}_batches")
        if loader.drop_last or (isinstance(limit, float) and limit < 1):
            pass  # It leaves samples out anyway, and these are the ones that DDP evaluates.
        elif size < sampler.num_replicas:
            self._stats.say_once(
                "As under DDP, a set that is too small to give each rank a batch repeats some."
            )
        elif takes_iterator or not _is_plain(loader):  # Its last batch could not be made again.
            self._stats.say_once(
                "As under DDP, evaluation repeats a few samples, since ddpx cannot tell the batches of a "
                "custom batch sampler, or of a step that takes dataloader_iter, in advance."
            )
        else:
            setattr(sampler, _PADDED, sampler.total_size)
            sampler.total_size = size
            sampler.num_samples = len(range(sampler.rank, size, sampler.num_replicas))
        return sampler

    def _evaluate(
        self, run: Callable[[Any, int], None], batch: Any, index: int, number: int, loader: Any
    ) -> None:
        self._share_buffers()
        if not _is_plain(loader) or not isinstance(loader.sampler, DistributedSampler):
            self._evaluated[number] = index + 1, index + 1, False
            return run(batch, index)
        rows, is_unpadded = loader.batch_sampler.batch_size, hasattr(loader.sampler, _PADDED)
        self._evaluated[number] = min((index + 1) * rows, len(loader.sampler)), index + 1, is_unpadded
        return self._run_or_repeat(run, batch, index, number, loader) if is_unpadded else run(batch, index)

    def _run_or_repeat(
        self, run: Callable[[Any, int], None], batch: Any, index: int, number: int, loader: Any
    ) -> None:
        if index == 0:
            self._shapes.clear()
        counts, sampler, rows = self._counts[number], loader.sampler, loader.batch_sampler.batch_size
        last, padded = int(max(counts)) - 1, getattr(sampler, _PADDED) // sampler.num_replicas
        has_repeats = last == (padded - 1) // rows
        is_missing = counts[self._group.index] <= last
        if index != last - is_missing or not has_repeats:
            return self._watched(run, batch, index)

        def needs_repeats() -> bool:
            self._vote = None
            sizes = [size for shape in self._shapes for size in shape or ()]
            own_rows = {rows if last else 0, (padded - 1) % rows + 1} - {0}
            by_shape = any(size % each == 0 for size in sizes for each in own_rows)
            is_needed = by_shape or (bool(self._shapes) and min(counts) <= last)
            # With no earlier batch, only the step's first collective is known, and any may follow it.
            is_needed |= last == 0 and bool(self._shapes - {None})
            if is_agreed := any(self._group.gather_objects(is_needed, "agreeing on the last batch")):
                self._stats.say_once(_REPEATS)
                self._evaluated[number] = padded, last + 1, False
            return is_agreed

        if is_missing:
            self._watched(run, batch, index)
            return run(_batch_as_under_ddp(loader, last), last) if needs_repeats() else None
        if len(sampler) < padded:
            return run(_batch_as_under_ddp(loader, last) if needs_repeats() else batch, index)
        if self._shapes or self.dummy_steps:
            needs_repeats()
            return run(batch, index)
        self._vote = needs_repeats
        try:
            self._watched(run, batch, index)
        finally:
            must_vote, self._vote = self._vote is not None, None
        if must_vote:
            needs_repeats()
        return None

    def _watched(self, run: Callable[[Any, int], None], batch: Any, index: int) -> None:
        with watching(self._note):
            run(batch, index)

    def _note(self, shape: tuple[int, ...] | None) -> None:
        if not self._is_logging:
            self._shapes.add(shape)
        if self._vote is not None:
            with watching(lambda shape: None):
                self._vote()
