"""Compare replay="auto" with replay=False on generated steps. Exits with 1 if any differ."""

import argparse
import os
import sys

from tests import harness
from tests.replay import cases


def main():
    parser = argparse.ArgumentParser(prog="scripts/replay-cases", description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    parser.add_argument("--toy", action="store_true", help="on plain CPU tensors, with no torch_xla")
    backends = ("xla", "native", "graphs")
    parser.add_argument("--backend", choices=backends, default="xla", help="graphs: a stand-in for CUDA's")
    options = parser.parse_args()
    harness.BACKEND = options.backend
    seeds, workers = range(options.seed, options.seed + options.count), len(os.sched_getaffinity(0))
    outcomes = harness.run_processes(
        cases.compare_share, [{}] * workers, seeds, workers, options.toy, deadline=60 + 5 * options.count
    )
    for outcome in outcomes:
        if outcome.exit_code:
            sys.exit(outcome.error or outcome.output[-4000:])
    wrong = sorted(seed for outcome in outcomes for seed in outcome.result[0])
    for seed in wrong[:20]:
        print(f"Seed {seed}:", *cases.generate(seed), sep="\n")
    print(f"{len(seeds)} cases, {sum(each.result[1] for each in outcomes)} with replays, {len(wrong)} wrong.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
