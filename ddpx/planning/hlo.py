"""Count the collectives in the text of an HLO module."""

import math
import re
from dataclasses import dataclass

# An asynchronous collective is a `-start` and a `-done`. One has the groups, the other the shape.
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<shape>.*?) "
    r"(?P<kind>all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?P<stage>-start|-done)?"
    r"\(%?(?P<operand>[\w.-]+)(?P<rest>.*)",
    re.MULTILINE,
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)]")
_GROUPS = re.compile(r"replica_groups=(?:\{\{([\d,]+)}|\[\d+,(\d+)]<=)")
_PRODUCT = re.compile(r"__cublas|__cudnn\$conv|__triton_(nested_)?gemm|kind=kOutput| (dot|convolution)\(")


@dataclass(frozen=True, kw_only=True)
class Collective:
    kind: str
    group_size: int
    count: int
    # Of the whole tensors: a gather's results, and a scatter's inputs.
    bytes: int


def _bytes(shape: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in _ARRAY.findall(shape)
    )


def _group_size(attributes: str, replicas: int) -> int:
    groups = _GROUPS.search(attributes)
    if groups is None:
        return replicas
    return groups[1].count(",") + 1 if groups[1] else int(groups[2])


def collectives(texts: list[tuple[str, int]], replicas: int) -> list[Collective]:
    """Totals by kind and group size, over modules given with the number of times that each runs."""
    sizes: dict[tuple[str, int], list[int]] = {}
    for text, repeats in texts:
        found = list(_INSTRUCTION.finditer(text))
        results = {match["operand"]: match["shape"] for match in found if match["stage"] == "-done"}
        # The TPU compiler spreads one collective over several fusions, each with a copy of it.
        chains = {}
        for match in found:
            if match["stage"] != "-done":
                chain = re.search(r'chain_id="(\d+)"', match["rest"])
                chains[chain[1] if chain else match.start()] = match
        for match in chains.values():
            group_size = _group_size(match["rest"], replicas)
            size = _bytes(results.get(match["name"], match["shape"]))
            size *= group_size if match["kind"] == "reduce-scatter" else 1
            # The TPU compiler writes a large reduce-scatter as an all-reduce in a computation of this name.
            is_scatter = text.startswith("%all-reduce-scatter", text.rfind("\n%", 0, match.end()) + 1)
            kind = "reduce-scatter" if is_scatter else match["kind"]
            sizes.setdefault((kind, group_size), []).extend([size] * repeats)
    return [
        Collective(kind=kind, group_size=group_size, count=len(each), bytes=sum(each))
        for (kind, group_size), each in sorted(sizes.items())
    ]


def overlapped_share(texts: list[str]) -> float | None:
    """Of the compiled schedule's all-gathers, by bytes, those that run beside a matrix product."""
    sizes = {True: 0, False: 0}
    for text in texts:
        under_way: dict[str, bool] = {}
        for line in text[text.rfind("\nENTRY") :].splitlines():
            match = _INSTRUCTION.match(line)
            if match is None or match["kind"] != "all-gather":
                under_way = dict.fromkeys(under_way, True) if _PRODUCT.search(line) else under_way
            elif match["stage"] != "-start":
                sizes[under_way.pop(match["operand"], False)] += _bytes(match["shape"])
            elif '"is_sync":true' not in line:
                under_way[match["name"]] = False
    return sizes[True] / total if (total := sum(sizes.values())) else None
