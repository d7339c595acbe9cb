"""MFU counts each batch's own arithmetic, on every back end."""

import lightning as L
import pytest
import torch
from torch import nn

from ddpx import flops
from ddpx.lightning.throughput import monitor_for
from tests.harness import run_ranks
from tests.lightning.modules import trainer

LENGTHS = [2, 2, 7, 2, 7, 7, 7, 7, 3]


class Projecting(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(8, 4), []

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def on_train_batch_end(self, *_):
        logged = self.trainer.callback_metrics
        self.seen.append(float(logged["run/mfu"] / logged["run/samples_per_second"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def flops_a_sample(_):
    fitter, module = trainer({}, 1, log_every_n_steps=1), Projecting()
    fitter.callbacks.append(monitor_for(module, fitter.strategy, peak_flops=1))
    fitter.fit(module, iter([torch.ones(3, length, 8) for length in LENGTHS]))
    assert module.seen == pytest.approx([2 * 2 * length * 8 * 4 for length in LENGTHS])


@pytest.mark.contract
def test_mfu_follows_the_shape_of_each_batch():
    run_ranks(flops_a_sample, 1)


@pytest.mark.eager
def test_a_fused_recurrent_layer_counts_as_its_products():
    with flops.Counter() as counter:
        nn.LSTM(8, 16)(torch.ones(5, 3, 8, requires_grad=True))[0].sum().backward()
    assert counter.total == 3 * 2 * 5 * 3 * 4 * 16 * (8 + 16)
