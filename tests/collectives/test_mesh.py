"""torch's own DTensor, on each back end, and on meshes that leave ranks out."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import ddpx
from ddpx.collectives import job
from tests.harness import Counts, assert_close, compiled, run_ranks

PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial()]


def redistributions(mesh, wholes, pairs):
    """For each pair of placements: this rank's part, or the error that torch raises."""
    parts = []
    for whole, (source, target) in zip(wholes, pairs, strict=True):
        # The same values on every rank, so a Partial stands for a multiple of them.
        spread = [Replicate() if placement.is_partial() else placement for placement in source]
        local = distribute_tensor(whole, mesh, spread, src_data_rank=None).to_local()
        tensor = DTensor.from_local(local, mesh, source, shape=whole.shape, stride=whole.stride())
        try:
            parts.append(tensor.redistribute(mesh, target).to_local() + 0)
        except RuntimeError as error:
            parts.append(str(error))
    return parts


def four_ranks(rank):
    device, mesh = ddpx.init(), ddpx.device_mesh([0, 2])
    tensor = DTensor.from_local(torch.ones(3, 4).to(device), mesh, [Shard(0)])
    assert tensor.size() == (6, 4)
    assert_close((tensor + 2).to_local(), torch.empty(0) if rank % 2 else torch.full((3, 4), 3.0), 0)
    spread = distribute_tensor(torch.arange(5.0).to(device) + rank, mesh, [Shard(0)])
    assert spread.to_local().tolist() == [[0, 1, 2], [], [3, 4], []][rank]

    whole = torch.arange(35.0).view(5, 7)
    for ranks in ([0, 2], [[0, 1], [2, 3]]):
        ours = ddpx.device_mesh(ranks)
        on_cpu = DeviceMesh("cpu", ranks, backend_override=(("gloo", None),) * ours.ndim)
        pairs = list(itertools.product(itertools.product(PLACEMENTS, repeat=ours.ndim), repeat=2))
        expected = redistributions(on_cpu, [whole] * len(pairs), pairs)
        ways = [
            (compiled(redistributions, strict=True), slice(None)),
            (redistributions, slice(6, None, 37)),
        ]
        for run, chosen in ways:
            job.current().backend.submit()
            counts, wholes = Counts(), [whole.to(device) for _ in pairs[chosen]]
            for part, wanted in zip(run(ours, wholes, pairs[chosen]), expected[chosen], strict=True):
                if isinstance(part, str) or isinstance(wanted, str):
                    assert str(part) == str(wanted)
                else:
                    assert_close(part, wanted, 0)
            assert run is redistributions or counts.executions <= 1
        if ours.ndim == 1 and rank % 2:
            assert list(job.current()._channels) == [(0, 1, 2, 3)]

    def compute(weight):
        """Ops that redistribute by themselves, views, a write in place, and a backward pass."""
        rows = distribute_tensor(weight, mesh, [Shard(0)]).requires_grad_()
        (rows.t() @ rows).mul_(2)[1:].softmax(0).square().sum().backward()
        return rows.grad.full_tensor()

    expected = (whole / 35).requires_grad_()
    (expected.t() @ expected).mul_(2)[1:].softmax(0).square().sum().backward()
    gradient = ddpx.compile(compute)((whole / 35).to(device))
    assert_close(gradient, torch.empty(0) if rank % 2 else expected.grad)

    named = ddpx.device_mesh([[0, 1], [2, 3]], ("across", "along"))["along"]
    summed = DTensor.from_local(torch.tensor([float(rank)]).to(device), named, [Partial()]).full_tensor()
    assert summed.tolist() == [[1], [5]][rank // 2]
    for bad in ([0, 0], [0, 4], [2, 0]):
        with pytest.raises(ddpx.DDPXError, match="device_mesh"):
            ddpx.device_mesh(bad)


@pytest.mark.contract
def test_every_redistribution_matches_cpu_tensors_and_outsiders_do_nothing():
    run_ranks(four_ranks, 4, deadline=400)
