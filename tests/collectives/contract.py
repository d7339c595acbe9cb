"""Calls that every transport must get right, with the answers worked out on the host."""

import functools

import torch

COMBINE = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
MOVES = ("broadcast", "all_gather", "all_to_all")
OPS = {
    torch.float32: ("sum", "product", "min", "max"),
    torch.bfloat16: ("sum",),
    torch.float16: ("max",),
    torch.float64: ("sum",),
    torch.int64: ("sum", "max", "bxor"),
    torch.int32: ("band", "bor"),
    torch.uint8: ("sum",),
    torch.bool: ("sum", "min"),
}
CASES = [
    *((name, dtype, None) for name in MOVES for dtype in OPS),
    *((name, dtype, op) for name in ("all_reduce", "reduce_scatter") for dtype in OPS for op in OPS[dtype]),
]


def case_id(case):
    return "-".join(str(part).removeprefix("torch.") for part in case if part)


def values(case, rank, size):
    name, dtype, _ = case
    numbers = (torch.arange(size * 5).view(size, 5) * 7 + rank * 3) % 11
    if dtype == torch.bool:
        return numbers % 3 == 0
    if not dtype.is_floating_point:
        return (numbers * 23 + (2**40 if dtype == torch.int64 else 0)).to(dtype)
    numbers = numbers.to(dtype) + 1
    # First, where torch_xla's own token would turn it into NaN for every later call.
    numbers[:, 0] = -torch.inf
    if name in MOVES:
        numbers[:, 1], numbers[:, 2] = -0.0, torch.finfo(dtype).smallest_normal / 4
        numbers[:, 3] = torch.nan if rank == 0 else 1
    return numbers


def call(case, group, tensor):
    name, _, op = case
    arguments = (group.size - 1,) if name == "broadcast" else (op,) if op else ()
    return getattr(group, name)(tensor, *arguments)


def expected(case, rank, size):
    name, _, op = case
    everyone = [values(case, other, size) for other in range(size)]
    if op:
        total = functools.reduce(COMBINE[op], everyone)
        return total if name == "all_reduce" else total[rank]
    stacked = torch.stack(everyone)
    return {"broadcast": everyone[-1], "all_gather": stacked, "all_to_all": stacked[:, rank]}[name]
