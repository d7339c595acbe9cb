"""Hand each of a Trainer's batches to the back end.

A training batch goes from Lightning to `Steps.train`, and through the back end's runner to
`Steps._training_step`, which has Lightning run the user's `training_step`. The backward pass goes on in
`DDPXStrategy.backward` and the `Reducer`, and `optimizer.step()` in `optim.updates.Update.step`.
"""

import contextlib
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import Logger

from ddpx import trace
from ddpx.backend import Call, Reshaping, Step
from ddpx.capture.arguments import named_leaves
from ddpx.collectives import repeats
from ddpx.collectives.group import Group
from ddpx.compile_stats import CompileStats
from ddpx.host import watchdog
from ddpx.lightning.batches import samples_and_tokens
from ddpx.lightning.dummy_steps import DummySteps
from ddpx.lightning.internals import Loops, fetching_to
from ddpx.lightning.options import StrategyOptions
from ddpx.lightning.padding import LengthBuckets
from ddpx.lightning.results import DeferredResults, Entry
from ddpx.lightning.uneven_evaluation import UnevenEvaluation
from ddpx.parallel import replicas
from ddpx.patches import Changes

__replay_scope__ = "trusted"

# A call's arguments and context, by name.
Given = Mapping[str, Any]
# A step's result and what it logged, which are both outputs of its graph.
Outcome = tuple[Any, list[Entry]]
_STEP_NAMES = ("training step", "validation step", "test step", "predict step")
# By whether a batch is the first since an update, and whether it leaves its gradients for a later one.
_PHASES = {
    (True, False): "",
    (True, True): "starts an accumulation",
    (False, True): "accumulates",
    (False, False): "ends an accumulation",
}


class Steps:
    def __init__(
        self,
        loops: Loops,
        group: Group,
        evaluation: UnevenEvaluation,
        stats: CompileStats,
        options: StrategyOptions,
        hlo_dir: Path | None,
    ) -> None:
        self._loops, self._group, self._evaluation, self._stats = loops, group, evaluation, stats
        self._trainer, self._module = loops.trainer, loops.trainer.lightning_module
        # Like eager dropout, each call of `predict` or `test` draws anew unless it is seeded anew.
        is_seeded = self._trainer.state.fn == "fit" or "PL_GLOBAL_SEED" in os.environ
        draws_anew = group.backend.seeds_by_position and not is_seeded
        self.seed = int(torch.randint(2**62, (), device="cpu")) if draws_anew else torch.initial_seed()
        self._seed_at(anew=True)
        self.before_shared_batch: Callable[[], None] = lambda: None
        self.buckets: LengthBuckets | None = None
        common: Any = {"roots": {"self": self._module}, "opaque": (pl.Trainer, Logger), "hlo_dir": hlo_dir}
        common |= {"stats": stats, "replay": options.replay, "compile": options.compile}
        self._runners = {name: group.backend.runner(Step(name=name, **common)) for name in _STEP_NAMES}
        loops.around_optimization(self.train)
        loops.around_accumulation_choice(_should_accumulate)
        loops.check_for_a_first_batch_first()

    def _counters(self) -> list[tuple[dict[str, Any], str]]:
        return [*self._loops.epoch_counters, *self._loops.update_counters]

    def prepare_batch(self, batch: Any) -> Any:
        """Pad it, and seed the hooks before the step, such as augmentation in `on_after_batch_transfer`."""
        position = () if self._trainer.training else (self._loops.evaluation_batch_idx + 1,)
        self._seed_at(len(_STEP_NAMES), self._loops.batches_trained + 1, *position)
        return batch if self.buckets is None or batch is None else self.buckets.pad(batch)

    def train(self, run: Callable[..., Any], arguments: Given, batch_idx: int, optimizer: Any) -> Any:
        """`run` is Lightning's optimization loop, and `arguments` are those of `training_step`."""
        trainer, stats, device = self._trainer, self._stats, self._group.backend.device
        is_automatic, is_accumulating = self._module.automatic_optimization, self._loops.is_accumulating
        is_first = batch_idx % trainer.accumulate_grad_batches == 0
        broadcasts_buffers = is_automatic and is_first and self._group.size > 1  # When torch's DDP does it.
        self._evaluation.buffers_may_differ = is_automatic and not is_accumulating
        inputs = {name: fetching_to(device, each) for name, each in arguments.items() if name != "batch_idx"}
        leaves, results = named_leaves(inputs), self._loops.active_results
        stats.calls["samples"] += samples_and_tokens(leaves)[0] * self._group.size
        call = Call(
            function=partial(self._training_step, run, list(arguments), broadcasts_buffers, results),
            arguments=inputs,
            context={"batch_idx": batch_idx, "optimizer": optimizer},
            form=(is_automatic, *arguments),
            number=trainer.global_step,
            phase=_PHASES[is_first, is_accumulating],
            is_rare=trainer.is_last_batch or (not batch_idx and self._loops.batches_trained > 0),
            counters=self._counters,
            why_expected=partial(self._why_expected, trainer.is_last_batch),
            length_hint=_length_hint(leaves),
        )
        started = time.perf_counter() - stats.seconds["compile"]
        output = self._run("training step", call, self._loops.batches_trained)
        stats.seconds["step"] += time.perf_counter() - stats.seconds["compile"] - started
        return output

    def _training_step(
        self,
        run: Callable[..., Any],
        names: Sequence[str],
        broadcasts_buffers: bool,
        results: Any,
        given: Given,
    ) -> Outcome:
        """What the back end captures: the forward pass, the backward pass and the update."""
        if broadcasts_buffers:
            replicas.broadcast(replicas.shared_buffers(self._module), self._group)
        arguments = OrderedDict((name, given[name]) for name in names)
        with _logged_values(results) as entries:
            if given["optimizer"] is None:  # Manual optimization.
                return trace.call(run, arguments), entries
            return trace.call(run, given["optimizer"], given["batch_idx"], arguments), entries

    def evaluate(self, name: str, step: Callable[..., Any], *args: Any) -> Any:
        """`args` are an iterator, or a batch and then its index and its loader's if the step takes them."""
        batch, indexes = fetching_to(self._group.backend.device, args[0]), args[1:]
        loader = indexes[1] if len(indexes) > 1 else 0
        batch_idx = indexes[0] if indexes else self._loops.evaluation_batch_idx
        remaining = self._loops.evaluation_batch_counts()[loader] - batch_idx - 1
        shared_batches, dummy_steps = self._evaluation.shared_batches(loader), self._evaluation.dummy_steps
        has_idle_ranks = dummy_steps is not None and dummy_steps.has_idle_ranks
        is_shared = batch_idx < shared_batches and not has_idle_ranks
        if name == "validation step" and is_shared and shared_batches < math.inf:
            self.before_shared_batch()
        if isinstance(results := self._loops.active_results, DeferredResults):
            results.can_sync_step = is_shared
        context = dict(zip(("batch_idx", "dataloader_idx"), indexes, strict=False))
        call = Call(
            function=partial(
                _evaluation_step, step, list(context), dummy_steps if has_idle_ranks else None, results
            ),
            arguments={"batch": batch, "is_shared": is_shared},
            context=context,
            form=has_idle_ranks,
            number=self._trainer.global_step,
            phase=f"loader {loader}" if loader else "",
            is_rare=self._trainer.sanity_checking or not batch_idx or remaining <= 0,
            counters=self._counters,
            why_expected=partial(self._why_expected, remaining <= 0 or not is_shared),
            length_hint=_length_hint(named_leaves({"batch": batch})),
        )
        return self._run(name, call, self._trainer.global_step, loader, batch_idx)

    def _run(self, name: str, call: Call, *position: int) -> Any:
        watchdog.note_progress()
        self._seed_at(_STEP_NAMES.index(name), *position)
        with Changes() as changes:
            if repeats.current is not None:  # Comparing shapes on the host would prevent replay.
                changes.set(repeats, "current", None)
            output, entries = self._runners[name](call)
        if entries:
            self._loops.active_results.extend(entries)
        return output

    def _why_expected(self, is_last: bool, changes: list[Reshaping]) -> str | None:
        """The reason why these new shapes are an expected recompile, or None if they are not."""
        buckets = self.buckets.lengths if self.buckets else self._loops.padded_lengths()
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

    def _seed_at(self, *position: int, anew: bool = False) -> None:
        """Seed from the step's position alone, so that a resumed run draws what the unbroken one did.

        Once a hook or a step has seeded torch, the draws follow from that instead, as they do in eager.
        """
        self._group.backend.seed_at(hash((self.seed, self._group.rank, *position)), anew)


def _evaluation_step(
    step: Callable[..., Any], names: Sequence[str], dummy_steps: DummySteps | None, results: Any, given: Given
) -> Outcome:
    with _logged_values(results) as entries, dummy_steps.step() if dummy_steps else contextlib.nullcontext():
        return trace.call(step, given["batch"], *(given[name] for name in names)), entries


def _logged_values(results: Any) -> contextlib.AbstractContextManager[list[Entry]]:
    """Collects what a step logs. Prediction logs nothing."""
    return results.capturing() if isinstance(results, DeferredResults) else contextlib.nullcontext([])


def _should_accumulate(lightnings_answer: Callable[[], bool]) -> bool:
    """Guard only the answer. The counters behind it would have each epoch's last batch traced again."""
    return trace.decide("whether gradients accumulate", lightnings_answer)


def _length_hint(leaves: Mapping[str, Any]) -> str:
    if any(name.endswith('["attention_mask"]') for name in leaves):
        return "Set DDPXStrategy(pad_to_buckets=True), or pad to a few lengths with ddpx.PaddingCollate"
    return Call.length_hint
