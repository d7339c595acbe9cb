"""`python -m ddpx.plan recipe=NAME target=SLICE`: will this job compile and fit on that slice?"""

import argparse
import signal
import sys
from typing import TYPE_CHECKING, Any

from ddpx.errors import DDPXError
from ddpx.planning import targets
from ddpx.planning.advice import Job
from ddpx.planning.planner import make_plan
from ddpx.planning.report import Plan

if TYPE_CHECKING:
    from lightning import LightningModule

    from ddpx.lightning.strategy import DDPXStrategy

__all__ = ["Plan", "plan"]


def plan(
    module: "LightningModule",
    batch: Any,
    target: str,
    *,
    strategy: "DDPXStrategy | None" = None,
    precision: str = "32-true",
    accumulate_grad_batches: int = 1,
    gradient_clip_val: float | None = None,
    gradient_clip_algorithm: str | None = None,
    sync_batchnorm: bool = False,
) -> Plan:
    """Trace `module`'s training step on one replica's `batch`, and compile it for `target`.

    The keywords are the Trainer's. The work is done on a copy, in other processes, so `module` is unchanged.
    """
    import lightning
    from torch import Tensor

    from ddpx.capture.arguments import named_leaves
    from ddpx.lightning.strategy import DDPXStrategy
    from ddpx.nested import map_tensors

    found = targets.find(target)
    if not isinstance(module, lightning.LightningModule):
        raise DDPXError(f"A plan needs a LightningModule, not a {type(module).__name__}.")
    if not isinstance(strategy, DDPXStrategy | None):
        raise DDPXError(f"strategy={strategy!r} is not a ddpx.DDPXStrategy.")
    if not isinstance(accumulate_grad_batches, int) or accumulate_grad_batches < 1:
        raise DDPXError(
            f"accumulate_grad_batches={accumulate_grad_batches!r} is not a positive whole number."
        )
    trainer = {
        "precision": precision,
        "accumulate_grad_batches": accumulate_grad_batches,
        "gradient_clip_val": gradient_clip_val,
        "gradient_clip_algorithm": gradient_clip_algorithm,
        "sync_batchnorm": sync_batchnorm,
    }
    lengths = {each.shape[:1] for each in named_leaves({"batch": batch}).values() if isinstance(each, Tensor)}
    rows = next(iter(lengths.pop()), None) if len(lengths) == 1 else None

    def build(size: int | None) -> tuple[Any, Any]:
        return module, batch if size == rows else map_tensors(batch, lambda tensor: tensor[:size])

    return make_plan(Job(build, vars(strategy.options) if strategy else {}, trainer, rows), found)


def main(arguments: list[str] | None = None) -> int:
    """Exit with 0 if the job fits, 1 if it does not fit or compile, and 2 if there is no plan."""
    parser = argparse.ArgumentParser(
        prog="python -m ddpx.plan", description=__doc__, epilog=f"Targets: {', '.join(targets.TARGETS)}."
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="target=, and those of ddpx.train")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    options = parser.parse_intermixed_args(arguments)
    named = [text for text in options.overrides if text.startswith("target=")]
    try:
        target = targets.find(named[-1].removeprefix("target=") if named else None)
        from ddpx.planning.recipe import plan_recipe

        result = plan_recipe([text for text in options.overrides if text not in named], target)
    except DDPXError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(result.to_json() if options.json else result)
    return 0 if result.fits else 1


if __name__ == "__main__":
    sys.exit(main())
