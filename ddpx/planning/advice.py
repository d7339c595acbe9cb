"""What to change in a job that does not compile or does not fit, found by planning the changes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ddpx.errors import DDPXError
from ddpx.planning.report import Plan
from ddpx.planning.targets import TARGETS

# What a job that turns sharding on must give up.
_WITH_FSDP = {"fsdp": True, "zero": False, "find_unused_parameters": False, "bucket_cap_mb": 25}
_UNSET = dict.fromkeys(("zero_group_size", "fsdp_group_size"))


@dataclass(frozen=True)
class Job:
    # Called in another process, with `batch_size`. It gives the LightningModule and one rank's batch.
    build: Callable[[int | None], tuple[Any, Any]]
    strategy: dict[str, Any]
    trainer: dict[str, Any]
    # None where a batch cannot be made smaller.
    batch_size: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    def with_strategy(self, **options: Any) -> "Job":
        given = {"bucket_cap_mb": 25} | self.strategy
        changed = {
            name: value for name, value in options.items() if (given.get(name) or None) != (value or None)
        }
        named = {f"strategy.{name}": value for name, value in changed.items()}
        return replace(self, strategy=self.strategy | changed, overrides=self.overrides | named)

    def in_smaller_batches(self, factor: int) -> "Job":
        rows, count = (
            (self.batch_size or 0) // factor,
            self.trainer.get("accumulate_grad_batches", 1) * factor,
        )
        named = {"data.batch_size": rows, "trainer.accumulate_grad_batches": count}
        trainer = self.trainer | {"accumulate_grad_batches": count}
        return replace(self, batch_size=rows, trainer=trainer, overrides=self.overrides | named)


def _smaller(job: Job, latest: Plan) -> Iterator[Job]:
    """The next things to try, from the one that costs the least speed. The global batch stays as it is."""
    memory = latest.memory
    if (sharded := job.with_strategy(**_WITH_FSDP, **_UNSET)) != job:
        yield sharded
    if memory is not None and memory.state > latest.usable_bytes:
        return
    if not job.strategy.get("activation_checkpointing"):
        yield job.with_strategy(activation_checkpointing=True)
    rows = job.batch_size or 1
    room = latest.usable_bytes - memory.state if memory else 0
    needed = (memory.peak - memory.state) / room if memory and room else 2
    if factors := [factor for factor in range(2, rows + 1) if rows % factor == 0]:
        yield job.in_smaller_batches(next((each for each in factors if each >= needed), rows))


def _is_too_large(plan: Plan) -> bool:
    return not plan.fits and (plan.error is None or "RESOURCE_EXHAUSTED" in plan.error)


def _search(job: Job, plan: Plan, make: Callable[[Job], Plan]) -> tuple[Job, Plan]:
    for candidate in _smaller(job, plan):
        with contextlib.suppress(DDPXError):  # The job refuses this change.
            if (result := make(candidate)).fits:
                return candidate, result
            if _is_too_large(result):
                return _search(candidate, result, make)
    return job, plan


def with_advice(plan: Plan, job: Job, make: Callable[[Job], Plan]) -> Plan:
    if plan.fits:
        return plan
    if not _is_too_large(plan):
        cures = [
            "Replace the op or the dtype that the compiler names. A TPU only emulates 64-bit types.",
            "To see the graph, train one step on the CPU with strategy.hlo_dir set.",
        ]
        return replace(plan, suggestions=cures)
    job, least = _search(job, plan, make)
    overrides = [
        f"{key}={'null' if value is None else str(value).lower()}" for key, value in job.overrides.items()
    ]
    peak = f"{least.memory.peak / 2**30:.1f} GiB" if least.memory else "more"
    if least.fits:
        advice = [f"It fits, in {peak} a chip, with {' '.join(overrides)}"]
        return replace(plan, suggestions=advice, fitting_overrides=overrides)
    advice = [f"Even with {' '.join(overrides)} it needs {peak} a chip."] if overrides else []
    precision = str(job.trainer.get("precision", "32-true"))
    if precision.startswith("32"):
        advice.append("Set trainer.precision=bf16-mixed, which halves most activations.")
    elif precision != "bf16-true":
        advice.append("Set trainer.precision=bf16-true, which halves the state too, at a cost in accuracy.")
    needed = least.memory.peak if least.memory else plan.usable_bytes
    larger = [
        t.name for t in TARGETS.values() if t.chips == plan.chips and t.chip.usable_gib * 2**30 > needed
    ]
    advice += [f"Use chips with more memory: {', '.join(larger)}."] if larger else []
    return replace(plan, suggestions=[*advice, "Use more chips, shorter sequences or a smaller model."])
