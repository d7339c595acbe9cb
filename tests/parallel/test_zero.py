"""ZeRO in a plain loop, against one eager process on the global batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpx
from ddpx import trace
from tests.harness import Counts, assert_close, collective_calls, compiled, is_xla, run_ranks


def grouped_adamw(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, others = ([p for p in trained if (p.dim() == 2) == wanted] for wanted in (True, False))
    return torch.optim.AdamW(
        [{"params": matrices}, {"params": others, "weight_decay": 0, "lr": 0.003}], 0.01, weight_decay=0.1
    )


def train_both(reference, group_size=None, max_norm=None, passes=1, replay=False):
    device, rank, world_size = ddpx.init(), dist.get_rank(), dist.get_world_size()
    model = ddpx.DistributedDataParallel(copy.deepcopy(reference).to(device), bucket_cap_mb=0.004)
    optimizer, plain = grouped_adamw(model), grouped_adamw(reference)
    ddpx.shard_optimizer(optimizer, model, group_size)

    replays = []

    def step(model, optimizer, batches):
        trace.on_replay(lambda: replays.append(None))
        optimizer.zero_grad()
        for batch in batches:
            (model(batch) - 1).square().mean().backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()

    run, counts = compiled(step, replay=replay, strict=True), Counts()
    for _ in range(12):
        batches = torch.randn(passes, world_size * 2, reference[0].in_features)
        run(model, optimizer, [batch[rank::world_size].to(device) for batch in batches])
        step(reference, plain, batches)
    if is_xla():
        assert (counts.compiles, counts.executions) == (1, 12)
        assert len(replays) >= 7 if replay else not replays
    assert_close(model.module.state_dict(), reference.state_dict())
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    held = [
        sum(
            getattr(value, "shard", value).numel()
            for state in each.state.values()
            for value in state.values()
            if value.dim()
        )
        for each in (optimizer, plain)
    ]
    return held[0] / held[1], len(model._reducer.sharding.plan)


def network():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(31, 31), nn.Tanh(), nn.Linear(31, 31), nn.Linear(31, 29), nn.Linear(29, 1))
    net[2].weight = net[0].weight
    net[3].bias.requires_grad_(False)
    return net


def three_ranks(rank):
    share, buckets = train_both(network(), replay=True)
    assert share <= 1.05 / 3
    # One bucket holds only the frozen bias.
    assert collective_calls("reduce_scatter") == 12 * (buckets - 1)
    # Eager ranks agree, once a step, that no bucket has changed since it left.
    assert collective_calls("all_reduce") == (0 if is_xla() else 12)
    train_both(network(), max_norm=0.5, passes=2)
    train_both(nn.Sequential(nn.Linear(1, 1)))


@pytest.mark.contract
def test_matches_unsharded_training_with_a_third_of_the_state():
    run_ranks(three_ranks, 3)


def two_by_two(rank):
    share, _ = train_both(network(), group_size=2, replay=True)
    assert 0.5 <= share <= 1.05 / 2
    model = ddpx.DistributedDataParallel(nn.Linear(2, 2, bias=False).to(ddpx.init()))
    with pytest.raises(ddpx.DDPXError, match="group_size=3 does not divide the 4 ranks"):
        ddpx.shard_optimizer(torch.optim.Adam(model.parameters()), model, 3)
    for kind in (torch.optim.Muon, torch.optim.LBFGS, torch.optim.Adafactor):
        with pytest.raises(ddpx.DDPXError, match=f"cannot shard {kind.__name__}"):
            ddpx.shard_optimizer(kind(model.parameters()), model)


@pytest.mark.contract
def test_state_is_sharded_within_groups_and_repeated_across_them():
    run_ranks(two_by_two, 4)
