"""Buckets leave while the backward pass goes on, and the gradients are still torch's."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpx
from ddpx.collectives import job
from tests.collectives.test_faults import assert_errors
from tests.harness import assert_close, environments, run_processes, run_ranks
from tests.lightning.modules import Classifier, Dropping, compare_with_ddp, loader

pytestmark = pytest.mark.eager
A_LAYER_A_BUCKET = 80 / 2**20


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, values, order=range(4), run=nn.Module.__call__):
        for index in order:
            values = run(self.layers[index], values).tanh()
        return values.sum()


def overlaps(_):
    model = ddpx.DistributedDataParallel(Chain(), bucket_cap_mb=A_LAYER_A_BUCKET)
    world = job.current().world
    channel, has_arrived, seen = world.channel_of(world.ranks), threading.Event(), []
    all_reduce = channel.all_reduce
    channel.all_reduce = lambda *arguments: (all_reduce(*arguments), has_arrived.set())
    # The backward pass stands at its last layer until a whole collective has run.
    model.module.layers[0].weight.register_hook(lambda _: seen.append(has_arrived.wait(30)))
    model(torch.ones(4)).backward()
    # One for each bucket, and one to agree that none has changed since it left.
    assert seen == [True] and channel.calls["all_reduce"] == 5


def test_a_bucket_is_averaged_before_the_backward_pass_ends():
    run_ranks(overlaps, 2)


def awkward_passes(rank):
    inputs = torch.full((4,), rank + 0.5, requires_grad=True)

    def recompute(layer, values):
        return checkpoint(layer, values, use_reentrant=True)

    def talking(layer, values):
        output = layer(values)
        output.register_hook(lambda gradient: dist.all_reduce(gradient.clone()) and None)
        return output

    def halve(parameter):
        parameter.grad.mul_(0.5)

    for zero in (False, True):
        for arguments in [
            ([[0, 1, 2, 3], [3, 2, 1, 0]][rank],),  # Ranks fill their buckets in another order.
            ([0, 3, 1, 2, 3], recompute),  # A gradient grows after its bucket has left.
            (range(4), talking),
        ]:
            alone = Chain()
            model = ddpx.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=A_LAYER_A_BUCKET)
            if zero:
                ddpx.shard_optimizer(torch.optim.SGD(model.parameters(), 1), model)
            losses = [each(inputs, *arguments) for each in (alone, model)]
            for each, loss in zip((alone, model.module), losses, strict=True):
                each.layers[2].weight.register_post_accumulate_grad_hook(halve)  # After ddpx's own hook.
                loss.backward()
            for ours, own in zip(model.parameters(), alone.parameters(), strict=True):
                dist.all_reduce(own.grad)
                assert_close(ours.grad + 0, own.grad / 2, 1e-7)

    model = ddpx.DistributedDataParallel(nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last))
    model(torch.ones(1, 2, 3, 3)).sum().backward()
    assert model.module.weight.grad.stride() == model.module.weight.stride()  # As fused optimizers need.


def test_any_order_late_changes_and_other_collectives_give_the_average():
    run_ranks(awkward_passes, 2)


def skips_a_layer(rank):
    model = ddpx.DistributedDataParallel(Chain(), bucket_cap_mb=A_LAYER_A_BUCKET)
    model(torch.ones(4), range(4 - rank)).backward()


def test_a_rank_that_leaves_a_layer_out_is_named_while_buckets_are_in_flight():
    outcomes = run_processes(skips_a_layer, environments(2), join=True, deadline=50)
    assert_errors(outcomes, [0, 1], r"On rank 1, the loss did not use layers\.3\.weight")


def as_ddp_to_the_bit(_):
    for make in (lambda: Dropping("AdamW", lr=0.1), lambda: Classifier("LBFGS", lr=0.1, max_iter=1)):
        (expected, _), (module, _) = compare_with_ddp(
            make, lambda: [loader(64, shuffle=True)], [{"bucket_cap_mb": A_LAYER_A_BUCKET}]
        )
        assert_close(module.state_dict(), expected.state_dict(), 0)


def test_dropout_and_any_optimizer_give_ddps_very_bits():
    run_ranks(as_ddp_to_the_bit, 2, join=False)
