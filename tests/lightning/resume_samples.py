"""The run that wrote the checkpoints in `resume_1/` and `resume_2/`, which later releases must resume."""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.lightning.modules import Dropping, dataset, loader, trainer


class Sampled(Dropping):
    validations = 0

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_validation_epoch_end(self):
        self.validations += 1

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(is_stateful, *callbacks, source=None, **options):
    """Three epochs of four steps."""
    L.seed_everything(0, verbose=False)
    data = dataset(16)
    if is_stateful:
        batches = StatefulDataLoader(data, 4, sampler=DistributedSampler(data, 1, 0))
    else:
        batches = DataLoader(data, 4, shuffle=True)
    callbacks = [EarlyStopping("loss_epoch", patience=9), *callbacks]
    options = {"max_epochs": 3, "callbacks": callbacks, "enable_checkpointing": True} | options
    fitter = trainer({"backend": "eager"}, 1, **options)
    fitter.fit(module := Sampled(), batches, loader(12), ckpt_path=source)
    return module
