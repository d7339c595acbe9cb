import pytest
import torch
import torch.distributed as dist

import ddpx
from tests.harness import Counts, assert_close, compiled, run_ranks

LENGTHS = [416, 536, 560, 544, 576, 512, 592, 360]


def eight_ranks(rank):
    whole = torch.arange(4096 * 16.0).view(4096, 16)
    mine = whole.split(LENGTHS)[rank].to(ddpx.init())
    assert_close(ddpx.all_gather_uneven(mine), whole, 0)
    dist.all_gather(parts := [mine.new_empty(length, 16) for length in LENGTHS], mine)
    assert_close(torch.cat([part.cpu() for part in parts]), whole, 0)


@pytest.mark.eager
def test_eight_ranks_of_different_lengths_all_get_every_row_in_order():
    run_ranks(eight_ranks, 8)


def three_ranks(rank):
    device, counts = ddpx.init(), Counts()
    for longest in range(2, 12):
        parts = [torch.full((2, length), length) for length in (longest, 0, 1)]
        assert_close(ddpx.all_gather_uneven(parts[rank].to(device), dim=-1), torch.cat(parts, 1), 0)
    assert counts.compiles == 0

    weights = torch.arange(10.0).view(2, 5)
    mine = torch.ones(2, (2, 0, 3)[rank]).to(device).requires_grad_()
    (ddpx.all_gather_uneven(mine, dim=1) * weights.to(device) * (rank + 1)).sum().backward()
    assert_close(mine.grad, 6 * weights.split([2, 0, 3], 1)[rank], 0)

    def static(rows):
        padded, lengths = ddpx.all_gather_uneven(rows, max_size=3)
        padded.square().sum().backward()
        return padded.detach(), lengths

    mine = torch.full(((2, 0, 3)[rank], 1), rank + 1.0).to(device).requires_grad_()
    padded, lengths = compiled(static, strict=True)(mine)
    assert (padded.flatten().tolist(), lengths.tolist()) == ([1, 1, 0, 0, 0, 0, 3, 3, 3], [2, 0, 3])
    assert_close(mine.grad, 6 * mine.detach(), 0)

    pair = dist.new_group([0, 2])
    if rank != 1:
        assert ddpx.all_gather_uneven(torch.ones(rank + 1).to(device), group=pair).shape == (4,)
    for odd, listed in [
        (torch.ones(4, 5), r"float32 \(4, 5\)"),
        (torch.ones(4, 2).long(), r"int64 \(4, 2\)"),
    ]:
        every_shape = rf"(?s)rank 0: float32 \(1, 2\).*rank 1: {listed}.*rank 2: float32 \(3, 2\)"
        with pytest.raises(ddpx.DDPXError, match=every_shape):
            ddpx.all_gather_uneven((odd if rank == 1 else torch.ones(rank + 1, 2)).to(device))
    with pytest.raises(ddpx.DDPXError, match="max_size=2"):
        ddpx.all_gather_uneven(torch.ones(3).to(device), max_size=2)


@pytest.mark.contract
def test_any_dimension_empty_ranks_gradients_static_form_and_disagreement():
    run_ranks(three_ranks, 3)
