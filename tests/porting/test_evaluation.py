"""Collectives in an evaluation whose set does not split evenly."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ddpx
from tests.harness import run_ranks
from tests.lightning.modules import REPLAYED, TRACED, trainer


def concatenated(x):
    parts = [torch.zeros_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


def summed(x):
    dist.all_reduce(total := x.sum())
    return total


def as_objects(x):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), x.tolist())
    return torch.tensor([value for part in parts for value in part])


def after_a_barrier(x):
    dist.barrier()
    return x


HELPERS = {
    "none": lambda x: x,
    "gather": concatenated,
    "sum": summed,
    "objects": as_objects,
    "barrier": after_a_barrier,
    "uneven": ddpx.all_gather_uneven,
}


class Evaluation(L.LightningModule):
    def __init__(self, helper, from_batch=0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.helper, self.from_batch, self.seen = helper, from_batch, []

    def training_step(self, x):
        return self.all_gather(x * self.weight).sum()

    def validation_step(self, x, batch_idx, dataloader_idx=0):
        self.log("total", x.sum(), reduce_fx="sum", sync_dist=True)
        if batch_idx >= self.from_batch:
            self.log("found", HELPERS[self.helper](x * self.weight).sum(), reduce_fx="sum", sync_dist=True)


def stacked(x):
    dist.all_gather_into_tensor(whole := x.new_empty(dist.get_world_size() * len(x)), x)
    return whole


class AtTheEnd(Evaluation):
    def validation_step(self, x, batch_idx, dataloader_idx=0):
        self.seen.append(x)

    def on_validation_epoch_end(self):
        own = torch.cat(self.seen)
        gathers = {
            "list": concatenated,
            "tensor": stacked,
            "rows": lambda x: self.all_gather(x.expand(2, -1)),
        }
        for name, gather in gathers.items() if self.helper == "gather" else [("total", HELPERS[self.helper])]:
            found = gather(own).cpu().flatten()
            self.log(name, found.sum() if name == "total" else found @ torch.arange(len(found)).float())


class Gathering(L.Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.log("gathered", concatenated(batch).sum(), reduce_fx="sum")


def samples(count, rows=4, **options):
    return DataLoader(torch.arange(count) + 100.0, rows, **options)


def evaluates(rank, world_size):
    def results(strategy, module, data, **options):
        return trainer(strategy, world_size, **options).validate(module, data, verbose=False)

    # The last batch is missing on some ranks, short on some, the only one, or has too few for all ranks.
    missing, short, only, few = 8 * world_size + 1, 6 * world_size - 1, 3 * world_size - 1, 1
    repeating = [
        *((lambda: Evaluation("gather"), samples(count), {}) for count in (missing, short, only, few)),
        *(
            (lambda name=name: Evaluation(name), samples(missing), {})
            for name in ("sum", "objects", "barrier")
        ),
        (lambda: Evaluation("gather", from_batch=1), samples(short), {}),
        (lambda: Evaluation("gather"), samples(8 * world_size - 1, drop_last=True), {}),
        (lambda: Evaluation("gather"), samples(short, num_workers=1, persistent_workers=True), {}),
        (lambda: Evaluation("gather"), [samples(short), samples(missing)], {}),
        (lambda: Evaluation("gather"), samples(6 * world_size - 1, 1), {"limit_val_batches": 0.5}),
        (lambda: Evaluation("none"), samples(short), {"callbacks": [Gathering()]}),
        (lambda: AtTheEnd("gather"), samples(missing), {}),
        (lambda: AtTheEnd("gather"), [samples(short), samples(missing)], {}),
        (lambda: Evaluation("sum"), samples(only), {}),
        (lambda: Evaluation("barrier"), samples(only), {}),
    ]
    expected = [results("ddp", make(), data, **options) for make, data, options in repeating]
    for number, (make, data, options) in enumerate(repeating):
        actual = results(REPLAYED if number % 2 else TRACED, make(), data, **options)
        assert actual == expected[number], number
    once = [("none", missing), ("none", only), *((name, short) for name in ("sum", "objects", "uneven"))]
    for helper, count in [*once, ("uneven", only)]:
        (metrics,) = results(TRACED, Evaluation(helper), samples(count))
        assert metrics["total"] == sum(range(100, 100 + count)), (helper, count)
    (metrics,) = results(TRACED, AtTheEnd("uneven"), samples(missing))
    assert metrics["total"] == sum(range(100, 100 + missing))


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.eager)])
def test_collectives_get_ddps_repeats_and_samples_count_once_without_them(world_size):
    run_ranks(evaluates, world_size, world_size, join=False)
