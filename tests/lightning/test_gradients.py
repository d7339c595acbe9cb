"""Gradients outlive a step only where something may read them."""

import lightning as L
import pytest
import torch
from torch import nn

from ddpx import DDPXError
from ddpx.xla import lazy
from ddpx.xla.live_tensors import live_tensors
from tests.harness import run_ranks
from tests.lightning.modules import Evaluated, PerBatch, compare_with_ddp, loader, trainer

WIDTH = 600


class Wide(Evaluated):
    def layers(self):
        return nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4))

    def on_train_batch_end(self, *_):
        self.copies = sum(each.shape == (WIDTH, WIDTH) for each in live_tensors() if lazy.on_device(each))


def corner(module):
    return module.net[2].weight.grad.cpu()[:2, :2].clone()


class Reader(L.Callback):
    def __init__(self):
        self.readers = [corner]

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 5:
            module.read = [read(module) for read in self.readers]


def released_or_kept(rank):
    def fit(callbacks, extra=None, **options):
        return compare_with_ddp(
            lambda: Wide(lr=0.001, momentum=0.9),
            lambda: [loader(28), loader(4)],
            [{}],
            devices=1,
            options=lambda: {"callbacks": callbacks(), **options},
            extra=extra,
        )[-1]

    module, fitter = fit(lambda: [PerBatch()], limit_val_batches=0)
    assert module.copies == 2  # The weight and its momentum.
    assert fitter.callbacks[0].compiles[-1] == 1 and fitter.strategy.report()["replayed_calls"] >= 4
    assert all(each.grad is None for each in module.parameters())
    fit(list, accumulate_grad_batches=2, max_epochs=2, val_check_interval=3)
    assert fit(lambda: [Reader()], lambda module: module.read)[0].copies == 3
    trainer({}, 1, fast_dev_run=True, limit_val_batches=0).fit(module := Wide(), loader(8))
    assert corner(module).any()

    class Hidden(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            torch.sum(getattr(module.net[0].bias, "GRAD".lower()))

    with pytest.raises(DDPXError, match="released after the update"):
        trainer({}, 1, callbacks=[Hidden()]).fit(Wide(), loader(8))


def test_gradients_that_no_hook_reads_are_released():
    run_ranks(released_or_kept, 1, join=False)
