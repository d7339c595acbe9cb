"""Train small models of other libraries under ddpx, beside eager PyTorch. Exits with 1 on a missed target."""

import argparse
import fnmatch
import os
import sys
import time

import ddpx  # noqa: F401  It loads libpython, which torch_xla needs.
from tests import harness
from tests.zoo import tally
from tests.zoo.models import MODELS
from tests.zoo.sweep import sweep


def main():
    parser = argparse.ArgumentParser(prog="scripts/zoo", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="models, such as 'timm/*' (default: all)")
    parser.add_argument("--list", action="store_true", help="print the names, and train nothing")
    parser.add_argument("--seed", type=int, default=0, help="chooses the weights and the batches")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--no-replay", action="store_true", help="train with replay=False")
    parser.add_argument("--fsdp", action="store_true", help="train with fsdp=True")
    parser.add_argument("--compile", action="store_true", help="train with compile=True")
    backends = ("xla", "native", "graphs")
    parser.add_argument("--backend", choices=backends, default="xla", help="graphs: a stand-in for CUDA's")
    options = parser.parse_args()
    harness.BACKEND = options.backend
    if unknown := [name for name in options.names if not fnmatch.filter(MODELS, name)]:
        parser.error(f"no model is named {', '.join(unknown)}. --list prints the names")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    names = [name for name in MODELS if any(fnmatch.fnmatch(name, each) for each in options.names)]
    if options.list:
        print("\n".join(names))
        return 0

    outcomes, start = {}, time.monotonic()
    print(tally.HEADING, flush=True)
    strategy = {"replay": not options.no_replay and "auto", "fsdp": options.fsdp, "compile": options.compile}
    for name, outcome in sweep(names, options.seed, options.workers, **strategy):
        outcomes[name] = outcome
        print(tally.line(name, outcome, time.monotonic() - start), flush=True)
    print(f"\n{tally.totals(outcomes)}")
    missed = tally.missed_targets(list(outcomes.values()), not options.no_replay, harness.is_xla())
    print("\n".join(["", *missed]) if missed else "\nAll targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
