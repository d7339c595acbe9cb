"""Evaluate each sample once, unless the user's collectives need the equal shares that DDP's repeats give.

Shares are cut to their true sizes, so ranks differ in their last batch alone. Before it, the ranks whose
batch is short or missing wait to hear whether the others' collectives need it whole.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import BatchSampler, DistributedSampler

from ddpx.collectives.group import Group, watching
from ddpx.journal import Journal
from ddpx.lightning.foresight import mentions
from ddpx.lightning.internals import Loops
from ddpx.patches import Changes

# On a sampler that has been cut. It may serve a later run too.
_PADDED = "padded_size"
_REPEATS = (
    "As under DDP, evaluation repeats a few samples, because {} equal shares. "
    "With torchmetrics, or ddpx.all_gather_uneven at the epoch's end, each sample counts once."
)
_GATHERS = {"all_gather", "all_gather_into_tensor", "all_gather_tensor"}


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


class Shares:
    def __init__(self, loops: Loops, group: Group, journal: Journal) -> None:
        self._loops, self._trainer, self._group, self._journal = loops, loops.trainer, group, journal
        # For each loader, the batches that each rank has.
        self._counts: list[tuple[float, ...]] = []
        # The shapes of the user's collectives in this loader's batches. None for one that takes any.
        self._shapes: set[tuple[int, ...] | None] = set()
        self._vote: Callable[[], Any] | None = None
        self._is_logging = False
        self._stand_by: Callable[[], None] | None = None
        loops.around_sampler_choice(self._without_repeats)
        if group.size > 1:
            loops.around_evaluation_batch(self._evaluate)

    def start(self, stand_by: Callable[[], None] | None) -> None:
        """`stand_by` takes the place of a batch that this rank lacks, where the layout needs every rank."""
        self._stand_by = stand_by
        counts = self._group.gather_objects(self._loops.evaluation_batch_counts(), "starting to evaluate")
        self._counts = list(zip(*counts, strict=False))

    def shared_batches(self, loader: int) -> float:
        return min(self._counts[loader])

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Around a collective of `self.log`, which needs no equal shares."""
        with Changes() as changes:
            changes.set(self, "_is_logging", True)
            yield

    def _may_gather(self, in_batches: bool, stage: Any) -> bool:
        name = "test" if stage == RunningStage.TESTING else "validation"
        hooks = [
            f"on_{name}_epoch_end",
            f"on_{name}_end",
            *(["on_train_epoch_end"] if name != "test" else []),
        ]
        hooks += [f"{name}_step", f"on_{name}_batch_start", f"on_{name}_batch_end"] if in_batches else []
        return mentions([self._trainer.lightning_module, *self._trainer.callbacks], hooks, _GATHERS)  # type: ignore[attr-defined]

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
        can_mend = _is_plain(loader) and not is_param_in_hook_signature(
            step, "dataloader_iter", explicit=True
        )
        if size < sampler.num_replicas * (loader.batch_size if loader.drop_last else 1):
            self._journal.say_once(
                "As under DDP, a set that is too small to give each rank a batch repeats some."
            )
        elif self._may_gather(not can_mend, mode):  # What follows the batches cannot be waited for.
            self._journal.say_once(_REPEATS.format("all_gather needs"))
        else:
            setattr(sampler, _PADDED, sampler.total_size)
            sampler.total_size = size
            sampler.num_samples = len(range(sampler.rank, size, sampler.num_replicas))
        return sampler

    def _evaluate(
        self, run: Callable[[Any, int], None], batch: Any, index: int, number: int, loader: Any
    ) -> None:
        done = index

        def counted(batch: Any, index: int) -> None:
            nonlocal done
            done = index
            run(batch, index)

        self._run_or_repeat(counted, batch, index, number, loader)
        counts = self._counts[number]
        if self._stand_by and index + 1 == counts[self._group.index] and max(counts) < math.inf:
            for _ in range(int(max(counts)) - done - 1):
                self._stand_by()

    def _run_or_repeat(
        self, run: Callable[[Any, int], None], batch: Any, index: int, number: int, loader: Any
    ) -> None:
        if not (_is_plain(loader) and hasattr(loader.sampler, _PADDED)):
            return run(batch, index)
        if index == 0:
            self._shapes.clear()
        counts, sampler, rows = self._counts[number], loader.sampler, loader.batch_sampler.batch_size
        last, padded = int(max(counts)) - 1, getattr(sampler, _PADDED) // sampler.num_replicas
        has_repeats = last == (padded - 1) // rows
        is_missing = counts[self._group.index] <= last
        if index != last - is_missing or not (has_repeats or min(counts) <= last):
            return self._watched(run, batch, index)

        def needs_repeats() -> bool:
            self._vote = None
            sizes = [size for shape in self._shapes for size in shape or ()]
            own_rows = {rows if last else 0, (padded - 1) % rows + 1} - {0}
            by_shape = any(size % each == 0 for size in sizes for each in own_rows)
            is_needed = by_shape or (bool(self._shapes) and min(counts) <= last)
            # With no earlier batch, only the step's first collective is known.
            is_needed |= last == 0 and has_spoken and self._may_gather(True, self._trainer.state.stage)
            if is_agreed := any(self._group.gather_objects(is_needed, "agreeing on the last batch")):
                self._journal.say_once(_REPEATS.format("its collectives need"))
            return is_agreed

        has_spoken = False
        if is_missing:
            self._watched(run, batch, index)
            return run(_batch_as_under_ddp(loader, last), last) if needs_repeats() else None
        if has_repeats and len(sampler) < padded:
            return run(_batch_as_under_ddp(loader, last) if needs_repeats() else batch, index)
        if self._shapes or self._stand_by:
            has_spoken = not self._shapes
            needs_repeats()
            return run(batch, index)
        self._vote, has_spoken = needs_repeats, True
        try:
            self._watched(run, batch, index)
        finally:
            must_vote, self._vote, has_spoken = self._vote is not None, None, False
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
