"""`torch.distributed` on ddpx's tensors gives what gloo gives on CPU tensors, inside a step and outside."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist

import ddpx
from tests.harness import Counts, assert_close, compiled, is_xla, run_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool]
OPS = [dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT]


def all_reduce(rows, op, group):
    dist.all_reduce(tensor := rows[0], op, group)
    return tensor


def broadcast(rows, op, group):
    dist.broadcast(tensor := rows[0], dist.get_process_group_ranks(group)[-1], group)
    return tensor


def all_gather(rows, op, group):
    dist.all_gather(parts := [torch.empty_like(rows[0].contiguous()) for _ in rows], rows[0], group)
    return torch.stack(parts)


def all_gather_into_tensor(rows, op, group):
    dist.all_gather_into_tensor(whole := rows.new_empty(rows.numel()), rows[0].flatten(), group)
    return whole


def reduce_scatter(rows, op, group):
    dist.reduce_scatter(part := rows.new_empty(rows.shape[1:]), list(rows), op, group)
    return part


def reduce_scatter_tensor(rows, op, group):
    dist.reduce_scatter_tensor(part := rows.new_empty(rows[0].numel()), rows.flatten(), op, group)
    return part


def all_to_all_single(rows, op, group):
    dist.all_to_all_single(arrived := rows.new_empty(rows.shape), rows, group=group)
    return arrived


CALLS = [all_reduce, broadcast, all_gather, all_gather_into_tensor, reduce_scatter, reduce_scatter_tensor]
CALLS += [all_to_all_single]


def cases(seed):
    """Every call with every dtype, and every op with every dtype, on shapes drawn from `seed`."""
    draw = random.Random(seed)
    pairs = [(call, draw.choice(OPS)) for call in CALLS] + [(all_reduce, op) for op in OPS]
    for (call, op), dtype in itertools.product(pairs, DTYPES):
        shape = draw.choice(
            [(), (0,), (2, 0), *([draw.randint(1, 4) for _ in range(n)] for n in (1, 2, 2, 3))]
        )
        if op == dist.ReduceOp.AVG and not dtype.is_floating_point:
            op = dist.ReduceOp.SUM
        yield call, op, dtype, shape, draw.random() < 0.5


def random_rows(count, shape, dtype):
    """Every dtype holds these values' sums and products exactly, so a reduction's order cannot show."""
    values = torch.randint(-6, 7, (count, *shape))
    return (values / 2 if dtype.is_floating_point else values.abs() // 2).to(dtype)


def against_gloo(rank, world_size, seed):
    device, everyone = ddpx.init(), list(range(world_size))
    for ranks in [everyone] if world_size == 2 else [everyone, [0, 2]]:
        ours, gloo = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
        if rank not in ranks:
            continue
        torch.manual_seed(seed + rank)
        chosen = list(cases(seed))[:: 1 if ranks == everyone else 5]
        inputs = [random_rows(len(ranks), shape, dtype) for _, _, dtype, shape, _ in chosen]

        def run(tensors, group, chosen=chosen, dense=False):
            results = []
            for (call, op, _, _, is_transposed), rows in zip(chosen, tensors, strict=True):
                rows = rows.transpose(1, -1) if is_transposed and rows.dim() > 1 else rows
                results.append(call(rows.contiguous() if dense else rows, op, group))
            return results

        # gloo itself takes only contiguous tensors.
        expected = run([values.clone() for values in inputs], gloo, dense=True)
        expected = [
            value.view(torch.uint8) != 0 if value.dtype == torch.bool else value for value in expected
        ]
        assert_close(run([values.clone() for values in inputs], ours), expected, 0)
        if not is_xla():
            continue
        on_device, counts = [values.to(device) for values in inputs], Counts()
        results = ddpx.compile(run, strict=True)(on_device, ours)
        assert (counts.compiles, counts.executions) == (1, 1)
        assert_close(results, expected, 0)
        few = slice(None, None, 3)
        assert_close(run([values.to(device) for values in inputs[few]], ours, chosen[few]), expected[few], 0)


@pytest.mark.parametrize(("world_size", "seed"), [(2, 0), (3, 1)])
@pytest.mark.contract
def test_collectives_match_gloo(world_size, seed):
    run_ranks(against_gloo, world_size, world_size, seed)


def other_calls(rank):
    device = ddpx.init()
    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    dist.broadcast_object_list(word := ["=" * rank], src=2)
    dist.scatter_object_list(mine := [None], ["a", "b", "c"], src=0)
    dist.gather_object(rank, gathered := [None] * 3 if rank == 1 else None, dst=1)
    assert (objects, word, mine) == ([{"rank": r} for r in range(3)], ["=="], ["abc"[rank]])
    assert gathered == ([0, 1, 2] if rank == 1 else None)
    dist.barrier()

    def uneven(values):
        dist.all_gather(parts := [values.new_empty(r, 2) for r in range(3)], values[:rank])
        arrived = values.new_empty(3 * rank, 2)
        dist.all_to_all_single(arrived, values, [rank] * 3, [0, 1, 2])
        dist.all_reduce(values.new_ones(()), async_op=True).wait()  # Unused on every rank.
        dist.all_reduce(dropped := values.sum())
        return torch.cat(parts), arrived, dropped if rank == 0 else None

    rows = [torch.arange(6.0).view(3, 2) + 10 * r for r in range(3)]
    start = [0, 0, 1][rank]
    expected = [
        torch.cat([rows[r][:r] for r in range(3)]),
        torch.cat([each[start : start + rank] for each in rows]),
    ]
    for run in (uneven, compiled(uneven, strict=True)):
        assert_close(run(rows[rank].to(device)), (*expected, sum(rows).sum() if rank == 0 else None), 0)

    def reads_on_one_rank(values):
        dist.all_reduce(values)
        assert rank != 0 or values[0].item() == 3
        dist.all_reduce(values)
        return values

    assert ddpx.compile(reads_on_one_rank)(torch.ones(2).to(device)).tolist() == [9, 9]
    with pytest.raises(ddpx.DDPXError, match="point-to-point"):
        dist.send(torch.ones(1), (rank + 1) % 3)
    with pytest.raises(ddpx.DDPXError, match=r"avg.*bool"):
        dist.all_reduce(torch.tensor(True), dist.ReduceOp.AVG)
    if hasattr(dist, "gather_single"):  # Later versions of torch have it.
        whole = torch.zeros(3, 1)
        dist.gather_single(torch.tensor([rank + 1.0]), whole if rank == 1 else None, dst=1)
        assert whole.tolist() == ([[1], [2], [3]] if rank == 1 else [[0]] * 3)
    for place in ("cpu", device):
        counts = torch.tensor([rank**2, -(rank**2), 2**60 + 1]).to(place)
        dist.all_reduce(counts, dist.ReduceOp.AVG)
        assert counts.tolist() == [1, -1, 2**60 + 1]
    with pytest.raises(ddpx.DDPXError, match="sends 1 elements to rank 0, which expects 2"):
        dist.all_to_all_single(torch.empty(6), torch.ones(3), [2] * 3, [1] * 3)


@pytest.mark.contract
def test_objects_uneven_sizes_and_results_that_some_ranks_drop_or_read():
    run_ranks(other_calls, 3)


def written_for_tpu(rank):
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    device = torch_xla.device()
    assert (xr.world_size(), xr.global_ordinal(), xm.is_master_ordinal()) == (3, rank, rank == 0)
    mine = torch.arange(3.0, device=device) + rank
    total, listed = xm.all_reduce(xm.REDUCE_SUM, mine), [mine.clone(), mine.long()]
    xm.all_reduce(xm.REDUCE_MAX, listed)
    mask = [torch.tensor([-torch.inf, rank]).to(device)]
    xm.collective_broadcast(mask, root_ordinal=1)
    results = {
        "total": (total, [3, 6, 9]),
        "mean": (xm.all_reduce(xm.REDUCE_SUM, mine, scale=0.5), [1.5, 3, 4.5]),
        "listed": (listed[0] + listed[1], [4, 6, 8]),
        "paired": (xm.all_reduce(xm.REDUCE_MUL, mine[1], groups=[[0, 2], [1]]), [3, 2, 3][rank]),
        "gathered": (xm.all_gather(mine[:1]), [0, 1, 2]),
        "unpinned": (xm.all_gather(mine[None, :1], dim=1, pin_layout=False), [[0, 1, 2]]),
        "scattered": (xm.reduce_scatter(xm.REDUCE_SUM, mine, 2.0, 0, 3), [6 + 6 * rank]),
        "exchanged": (xm.all_to_all(mine, 0, 0, 3), [rank, rank + 1, rank + 2]),
        "mask": (mask[0], [-torch.inf, 1]),
    }
    assert xm.mesh_reduce("sum", total[0], sum) == 9
    for name, (result, expected) in results.items():
        assert result.tolist() == expected, name
    assert xm.rendezvous("tag", b"x" * rank) == [b"", b"x", b"xx"]
    with pytest.raises(ddpx.DDPXError, match="collective_permute"):
        xm.collective_permute(mine, [[0, 1], [1, 2], [2, 0]])

    weight = torch.nn.Parameter(torch.zeros(2).to(device))
    optimizer, counts = torch.optim.SGD([weight], lr=1.0), Counts()
    for _ in range(3):
        with torch_xla.step():
            optimizer.zero_grad()
            (weight * (rank + 1.0)).sum().backward()
            xm.optimizer_step(optimizer)
    assert (weight.tolist(), counts.compiles, counts.executions) == ([-6, -6], 1, 3)


def test_a_script_written_for_tpu_is_right_across_cpu_processes():
    run_ranks(written_for_tpu, 3)
