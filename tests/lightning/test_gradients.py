"""Gradients outlive a step as they do under DDP, however a hook comes to read them."""

import gc

import lightning as L
from torch import nn

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.live_tensors import live_tensors
from tests.harness import run_ranks
from tests.lightning.modules import Evaluated, PerBatch, compare_with_ddp, loader

WIDTH = 600


class Wide(Evaluated):
    def layers(self):
        return nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4))

    def on_train_start(self):
        gc.collect()  # What the fit before has left.

    def on_train_batch_end(self, *_):
        self.copies = sum(each.shape == (WIDTH, WIDTH) for each in live_tensors() if lazy.on_device(each))


class Freeing(Wide):
    def configure_optimizers(self):
        configuration = super().configure_optimizers()
        configuration["optimizer"].register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
        return configuration


class Reader(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 7:  # Once, in a replayed step, and by no name that its code shows.
            module.read = getattr(module.net[2].weight, "GRAD".lower()).cpu()


def kept_or_freed(rank):
    def fit(kind, callbacks, extra=None):
        module, fitter = compare_with_ddp(
            lambda: kind(lr=0.001, momentum=0.9),
            lambda: [loader(36)],
            [{}],
            devices=1,
            options=lambda: {"callbacks": [PerBatch(), *callbacks], "limit_val_batches": 0},
            extra=extra,
        )[-1]
        assert fitter.callbacks[0].compiles[-1] == 1 and fitter.strategy.report()["replayed_calls"] >= 4
        return module.copies

    # The weight, its momentum and its gradient.
    assert fit(Wide, [Reader()], lambda module: module.read) == 3
    assert fit(Freeing, []) == 2


def test_gradients_are_kept_unless_the_step_frees_them():
    run_ranks(kept_or_freed, 1, join=False)
