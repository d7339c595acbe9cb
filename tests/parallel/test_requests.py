"""What a model's own layers and attributes ask of DDP, and activation checkpointing."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

import ddpx
from tests.harness import assert_close, compiled, is_xla, run_ranks
from tests.lightning.modules import Classifier, compare_with_ddp, loader, trainer
from tests.parallel import checkpointed
from tests.parallel.scenarios import assert_passes


def gradients(model, x):
    model.zero_grad()
    (output := model(x)).sin().sum().backward()
    return output.detach()


class Activated(nn.SyncBatchNorm):
    def forward(self, input):
        return super().forward(input * 2).relu()


def a_subclass_of_sync_batch_norm_runs_its_own_forward(rank, device):
    x, reference = torch.randn(6, 3), nn.BatchNorm1d(3)
    run, model = compiled(gradients), ddpx.DistributedDataParallel(Activated(3).to(device))
    for _ in range(5):
        output, expected = run(model, x[rank::2].to(device)), reference(x * 2).relu()
    assert_close((output, model.module.state_dict()), (expected[rank::2], reference.state_dict()))
    assert_close(model.eval()(x.to(device)), reference.eval()(x * 2).relu())


def a_layer_normalizes_over_its_own_process_group(rank, device):
    x, groups = torch.randn(6, 3)[rank::2], [dist.new_group([each]) for each in range(2)]
    model = ddpx.DistributedDataParallel(nn.SyncBatchNorm(3, process_group=groups[rank]).to(device))
    assert_close(compiled(gradients)(model, x.to(device)), nn.BatchNorm1d(3)(x))


def a_rank_may_have_no_rows(rank, device):
    x, layer = torch.randn(4, 3), nn.SyncBatchNorm(3).to(device)
    layer(x[: 4 * rank].to(device))
    assert_close(layer.running_mean, x.mean(0) / 10)


def buffers_that_are_not_broadcast_start_as_each_ranks_own(rank, device):
    (layer := nn.BatchNorm1d(2)).running_mean.fill_(rank)
    ddpx.DistributedDataParallel(layer.to(device), broadcast_buffers=False)
    assert layer.running_mean.tolist() == [rank] * 2


def what_cannot_be_honoured_is_refused(rank, device):
    layers = nn.Sequential(nn.Linear(2, 2 + rank), nn.Linear(2, 2)).to(device)
    layers._ddp_params_and_buffers_to_ignore = ["0.weight", "0.bias"]  # So their shapes may differ.
    model = ddpx.DistributedDataParallel(layers)
    with pytest.raises(ddpx.DDPXError, match=r"ZeRO cannot shard 0\.weight, which is each rank's own"):
        ddpx.shard_optimizer(torch.optim.Adam(model.parameters()), model)
    layer = nn.Linear(2, 2).to(device)
    _apply_optimizer_in_backward(torch.optim.SGD, layer.parameters(), {"lr": 0.1})
    with pytest.raises(ddpx.DDPXError, match="weight has an optimizer that steps in the backward pass"):
        ddpx.DistributedDataParallel(layer)


SCENARIOS = [
    a_subclass_of_sync_batch_norm_runs_its_own_forward,
    a_layer_normalizes_over_its_own_process_group,
    a_rank_may_have_no_rows,
    buffers_that_are_not_broadcast_start_as_each_ranks_own,
    what_cannot_be_honoured_is_refused,
    *checkpointed.SCENARIOS,
]


@pytest.mark.contract
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_in_a_plain_loop(scenario, backend):
    assert_passes(scenario, SCENARIOS, backend)


class Ignoring(Classifier):
    def __init__(self, rank):
        super().__init__()
        self.net[2].bias.data.fill_(rank)
        self.net.register_buffer("tally", torch.tensor(10.0 * rank))
        # torch looks the model's own parameters up as `name` at the start, and as `.name` when it averages.
        self.one, self.other, self.both = (nn.Parameter(torch.tensor(1.0 + rank)) for _ in range(3))
        self._ddp_params_and_buffers_to_ignore = ["net.2.bias", "net.tally", "one", ".other", "both", ".both"]

    def loss(self, batch):
        self.net.tally += 1
        return super().loss(batch) * (self.one * self.other * self.both).sin()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def ignores(rank):
    compare_with_ddp(lambda: Ignoring(rank), lambda: [loader(48)], [{}])
    if not is_xla():
        # Only rank 1's own gradient is infinite.
        (module := Ignoring(rank)).both.register_hook(lambda gradient: gradient / (1 - rank))
        (fitter := trainer({"skip_nonfinite": True})).fit(module, loader(16))
        assert fitter.strategy.report()["skipped_steps"] == 2


@pytest.mark.contract
def test_tensors_that_the_model_wants_ignored_are_as_under_ddp():
    run_ranks(ignores, 2, join=False)
