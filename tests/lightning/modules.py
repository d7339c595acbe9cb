"""Small modules and data, and a Trainer that makes no noise."""

import logging

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpx
from tests.harness import Counts, assert_close, backend_name


def dataset(size, features=8, classes=4):
    generator = torch.Generator().manual_seed(size)
    inputs = torch.randn(size, features, generator=generator)
    return TensorDataset(inputs, torch.randint(classes, (size,), generator=generator))


def loader(size, batch_size=4, **options):
    return DataLoader(dataset(size), batch_size, **options)


def warm_up(optimizer):
    """From a learning rate of 0, through 1, to a value that repeats."""
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1.0, 10 / (step + 1)))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Classifier(L.LightningModule):
    def __init__(self, optimizer="SGD", **settings):
        super().__init__()
        self.optimizer_name, self.settings = optimizer, settings or {"lr": 0.1, "momentum": 0.9}
        torch.manual_seed(0)
        self.net = self.layers()

    def layers(self):
        return nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 4))

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return warm_up(getattr(torch.optim, self.optimizer_name)(self.parameters(), **self.settings))


class Evaluated(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Tied(Classifier):
    def layers(self):
        net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
        net[2].weight = net[0].weight
        return net


class Dropping(Classifier):
    def layers(self):
        return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 4))


class Normalized(Evaluated):
    def layers(self):
        return nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4))


class PerBatch(L.Callback):
    """torch_xla's counts after each training batch, and each batch's loss."""

    def on_train_start(self, trainer, module):
        self.counts, self.compiles, self.executions, self.losses = Counts(), [], [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.compiles.append(self.counts.compiles)
        self.executions.append(self.counts.executions)
        self.losses.append(outputs["loss"].item() if outputs else None)


def for_this_backend(options):
    backend = options.get("backend", backend_name())
    return {name: v for name, v in options.items() if name != "replay" or backend != "eager"} | {
        "backend": backend
    }


def trainer(strategy, devices=2, **options):
    """`strategy` is a name, or the arguments of a DDPXStrategy."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "num_sanity_val_steps": 0}
    if "max_steps" not in options:
        quiet["max_epochs"] = 1
    if isinstance(strategy, dict):
        strategy = ddpx.DDPXStrategy(**for_this_backend(strategy))
    return L.Trainer(strategy=strategy, accelerator="cpu", devices=devices, **quiet | options)


TRACED, REPLAYED = {"replay": False}, {"replay": True}
ZERO, ZERO_REPLAYED = {"zero": True, "replay": False}, {"zero": True, "replay": True}


def compare_with_ddp(make_module, make_loaders, variants, devices=2, oracle="ddp", options=dict, extra=None):
    """Fit under Lightning's `ddp`, then under each variant of ddpx, and compare weights and metrics.

    Call it on ranks that have not joined a ddpx job. Returns each fit's module and Trainer.
    """
    fits, expected = [], None
    distinct = {repr(for_this_backend(variant)): variant for variant in variants}
    for strategy in (oracle, *distinct.values()):
        L.seed_everything(1, verbose=False)
        module, fitter = make_module(), trainer(strategy, devices, **options())
        fitter.fit(module, *make_loaders())
        outcome = (
            module.state_dict(),
            dict(fitter.callback_metrics),
            fitter.global_step,
            extra and extra(module),
        )
        if fits:
            assert_close(outcome, expected)
        else:
            expected = outcome
            start = make_module().state_dict()
            assert any(not torch.equal(value, start[name]) for name, value in outcome[0].items())
        fits.append((module, fitter))
    return fits
