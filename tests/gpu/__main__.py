"""Check ddpx on one GPU and compare it with its peers. docs/reference/gpu-suite.md describes the parts."""

import sys

from benchmarks.gpu import host as hosts
from benchmarks.gpu import session
from benchmarks.gpu.benchmark import Benchmark
from tests.gpu.parts import Checks


def matches(choice, name):
    """`two/zero` chooses each part that has both words in its name."""
    return set(choice.split("/")) <= set(name.split("/"))


def sections_of(host, choices, skipped):
    def is_chosen(name):
        is_named = not choices or any(matches(choice, name) for choice in choices)
        return is_named and not any(matches(choice, name) for choice in skipped)

    return [Checks(host, is_chosen), Benchmark(host, is_chosen)]


def _parts(choices, skipped=()):
    sections = sections_of(hosts.find(is_rehearsal=True), choices, skipped)
    return [part for section in sections for part in section.parts]


def main(arguments):
    parser = session.parser_for("scripts/gpu-suite", __doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="words of parts' names, as in eager/two")
    parser.add_argument("--skip", action="append", default=[], metavar="PART", help="leave these parts out")
    parser.add_argument("--list", action="store_true", help="only print the names of the chosen parts")
    options = parser.parse_intermixed_args(arguments)
    for choice in (*options.parts, *options.skip):
        if not (parts := _parts([choice])):
            parser.error(f"no part is named {choice}. See them all with --list")
        if choice in options.parts and all(part.lacks for part in parts):
            parser.error(f"{choice} cannot run: {parts[0].lacks}")
    if not (parts := _parts(options.parts, options.skip)):
        parser.error("--skip leaves no part to run")
    if options.list:
        print(*(part.task.name for part in parts if not part.task.name.endswith("/flops")), sep="\n")
        return 0
    host = session.find_host(parser, options)
    return session.run(
        [parser.prog, *arguments], options, host, sections_of(host, options.parts, options.skip)
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
