"""Under full sharding, ranks may have different numbers of batches to evaluate."""

import functools
import traceback

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ddpx
from tests.harness import assert_close, run_ranks
from tests.lightning.modules import trainer


class Branching(L.LightningModule):
    """Each batch of each loader uses another layer."""

    def __init__(self, reads=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.reads, self.seen = nn.ModuleList(nn.Linear(2, 1 + n) for n in range(3)), reads, []
        self.allow_zero_length_dataloader_with_multiple_devices = True

    def predict_step(self, x, batch_idx, dataloader_idx=0):
        output = self.layers[(batch_idx + dataloader_idx) % 3](x).sum(1)
        if self.reads:  # A graph break between two gathers.
            output = self.layers[0](x)[:, 0] + output.sum().item()
        return output

    def validation_step(self, x, batch_idx, dataloader_idx=0):
        self.seen.append(self.predict_step(x, batch_idx, dataloader_idx))


def batches(count):
    return list(torch.arange(4.0 * count).view(count, 2, 2))


class Stream:
    """It has no length."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(batches(self.count))


def check(kind, counts, reads=False, predicts=False):
    module, reference = Branching(reads), Branching(reads)
    runner, loaders = trainer({"fsdp": True, "timeout": 60}), list(map(kind, counts))
    expected = [
        [reference.predict_step(x, index, number) for index, x in enumerate(batches(count))]
        for number, count in enumerate(counts)
    ]
    if predicts:
        assert_close(runner.predict(module, loaders), expected)
    else:
        runner.validate(module, loaders, verbose=False)
        assert_close(module.seen, [each for outputs in expected for each in outputs])


def listed(count):
    return DataLoader(batches(count), None, sampler=Own(range(count)))


class Own(torch.utils.data.DistributedSampler):
    """Lightning leaves it alone."""

    def __init__(self, indexes):
        super().__init__(indexes, num_replicas=1, rank=0, shuffle=False)


def streams_of_any_length(rank):
    check(Stream, [(3, 1)[rank], (1, 2)[rank]])


def a_loader_that_is_empty_on_one_rank(rank):
    check(Stream, [(0, 1)[rank], (2, 0)[rank], 1])


def no_batch_at_all(rank):
    check(listed, [(2, 0)[rank]])


def a_step_that_reads(rank):
    check(Stream, [(1, 2)[rank]], reads=True)


def predicting(rank):
    check(Stream, [(2, 1)[rank], (1, 3)[rank]], predicts=True)


def shares_that_leave_a_rank_a_batch_short(rank):
    class Logging(Branching):
        def validation_step(self, x, batch_idx, dataloader_idx):
            self.log("total", self.layers[dataloader_idx](x).sum(), reduce_fx="sum", sync_dist=True)

    rows = torch.arange(10.0).view(5, 2)
    results = trainer({"fsdp": True}).validate(
        Logging(), [DataLoader(rows, 2) for _ in range(2)], verbose=False
    )
    for number, layer in enumerate(Branching().layers[:2]):
        assert results[number][f"total/dataloader_idx_{number}"] == pytest.approx(layer(rows).sum().item())


SCENARIOS = [
    streams_of_any_length,
    a_loader_that_is_empty_on_one_rank,
    no_batch_at_all,
    a_step_that_reads,
    predicting,
    shares_that_leave_a_rank_a_batch_short,
]


def run_all(rank):
    faults = {}
    for scenario in SCENARIOS:
        try:
            scenario(rank)
        except Exception:
            faults[scenario] = traceback.format_exc()

    class Gathering(Branching):
        def validation_step(self, x):
            self.all_gather(self.layers[0](x))

    with pytest.raises(ddpx.DDPXError, match="a collective in a batch that some ranks do not have"):
        trainer({"fsdp": True}).validate(Gathering(), Stream(1 + rank))
    return faults


@functools.cache
def faults_on(backend):
    return run_ranks(run_all, 2, join=False, deadline=300)


@pytest.mark.contract
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_batch_gets_the_whole_models_result(scenario, backend):
    for faults in faults_on(backend):
        assert scenario not in faults, faults[scenario]
