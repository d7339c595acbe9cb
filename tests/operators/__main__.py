"""Compare torch's table of operators on a device with eager PyTorch. Exits with 1 if any case is at fault."""

import argparse
import collections
import fnmatch
import os
import random
import sys

import ddpx  # noqa: F401  It loads libpython, which torch_xla needs.
from tests.devices import fakes
from tests.operators import cases
from tests.operators.compare import FAULTS, VERDICTS
from tests.operators.sweep import sweep


def main():
    parser = argparse.ArgumentParser(prog="scripts/operators", description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["*"], help="operators, such as 'linalg.*' (default: all)"
    )
    parser.add_argument(
        "--device", choices=fakes.STAND_INS, default="cpu", help="tpu and gpu are CPU stand-ins"
    )
    parser.add_argument("--dtypes", nargs="+", choices=cases.DTYPES, default=list(cases.DTYPES))
    parser.add_argument("--samples", type=int, default=3, help="the most for each operator and type")
    parser.add_argument("--slice", type=int, help="take only this many pairs of an operator and a type")
    parser.add_argument("--seed", type=int, default=0, help="chooses the slice, the samples and their values")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--verbose", action="store_true", help="print the cases that are right too")
    options = parser.parse_args()
    if unknown := [name for name in options.names if not fnmatch.filter(cases.OPERATORS, name)]:
        parser.error(f"no operator is named {', '.join(unknown)}")
    if min(options.samples, options.workers, 1 if options.slice is None else options.slice) < 1:
        parser.error("--samples, --slice and --workers must be at least 1")
    names = {name for pattern in options.names for name in fnmatch.filter(cases.OPERATORS, pattern)}
    pairs = [(name, dtype) for name, dtype in cases.pairs() if name in names and dtype in options.dtypes]
    if options.slice:
        pairs = random.Random(options.seed).sample(pairs, min(options.slice, len(pairs)))

    totals = collections.Counter()
    for case, outcome in sweep(pairs, options.device, options.samples, options.seed, options.workers):
        totals[case.dtype, outcome.verdict] += 1
        if outcome.detail or options.verbose:
            print(f"{outcome.verdict}: {case}: {outcome.detail}", flush=True)
    print(f"\n| {options.device} | {' | '.join(VERDICTS[1:])} |\n{'|---' * len(VERDICTS)}|")
    for dtype in options.dtypes:
        print(f"| {dtype} | {' | '.join(str(totals[dtype, verdict]) for verdict in VERDICTS[1:])} |")
    return int(any(verdict in FAULTS for _, verdict in +totals))


if __name__ == "__main__":
    sys.exit(main())
