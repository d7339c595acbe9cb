"""Compare ddpx with its peers on one GPU. docs/reference/benchmark.md gives the method."""

import sys
from collections.abc import Sequence

from benchmarks.gpu import session
from benchmarks.gpu.benchmark import Benchmark
from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.workloads import WORKLOADS


def main(arguments: Sequence[str]) -> int:
    parser = session.parser_for("scripts/bench", __doc__)
    parser.add_argument("--device", choices=["gpu"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: all")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="default: all")
    options = parser.parse_args(arguments)
    host = session.find_host(parser, options)
    chosen = {
        f"bench/{workload}/{contender}"
        for workload in options.workloads or WORKLOADS
        for contender in options.contenders or CONTENDERS
    }
    benchmark = Benchmark(host, chosen.__contains__)
    if options.contenders and (lacking := [part.lacks for part in benchmark.parts if part.lacks]):
        parser.error(f"a chosen contender cannot run: {lacking[0]}")
    return session.run([parser.prog, *arguments], options, host, [benchmark])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
