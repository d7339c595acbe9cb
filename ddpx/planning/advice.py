"""What to change in a job that does not compile or does not fit."""

from typing import Any

from ddpx.planning.report import Plan
from ddpx.planning.targets import TARGETS


def suggest(plan: Plan, strategy: dict[str, Any], trainer: dict[str, Any]) -> list[str]:
    if plan.fits:
        return []
    if plan.error is not None and "RESOURCE_EXHAUSTED" not in plan.error:
        return [
            "Replace the op or the dtype that the compiler names. A TPU only emulates 64-bit types.",
            "To see the graph, train one step on the CPU with strategy.hlo_dir set.",
        ]
    memory, advice = plan.memory, []
    if memory is None or memory.state < plan.usable_bytes:
        advice += [
            "Lower data.batch_size, and raise trainer.accumulate_grad_batches to keep the global batch.",
            "Recompute activations with torch.utils.checkpoint.",
        ]
    if not strategy.get("zero"):
        advice.append(
            f"Set strategy.zero=true, which splits the optimizer's state over the {plan.chips} chips."
        )
    elif strategy.get("zero_group_size"):
        advice.append("Raise strategy.zero_group_size, or unset it, to split the optimizer's state further.")
    precision = str(trainer.get("precision", "32-true"))
    if precision.startswith("32"):
        advice.append("Set trainer.precision=bf16-mixed, which halves most activations.")
    elif precision != "bf16-true":
        advice.append("Set trainer.precision=bf16-true, which halves the state too, at a cost in accuracy.")
    needed = memory.peak if memory else plan.usable_bytes
    larger = [
        t.name for t in TARGETS.values() if t.chips == plan.chips and t.chip.usable_gib * 2**30 > needed
    ]
    if larger:
        return [*advice, f"Use chips with more memory: {', '.join(larger)}."]
    return [
        *advice,
        "Use a smaller model: every chip holds all the parameters, however many chips there are.",
    ]
