"""What people train with a Trainer is replayed on the native back end, with the bits of `replay=False`."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from ddpx.capture.runner import Runner
from ddpx.collectives import job
from tests.harness import assert_close, run_ranks
from tests.lightning.modules import Evaluated, Normalized, loader, trainer
from tests.replay.test_libraries import Adversarial, Lora
from tests.scenarios import scenarios

BACKENDS = [pytest.param("native", marks=pytest.mark.slow), "graphs"]
pytestmark = [pytest.mark.eager, pytest.mark.parametrize("backend", BACKENDS, indirect=True)]


class Blocks(Evaluated):
    def __init__(self):
        super().__init__("AdamW", lr=0.05)

    def layers(self):
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh()) for _ in range(3))
        return nn.Sequential(nn.Sequential(*blocks), nn.Linear(8, 4))

    def train_dataloader(self):
        return loader(192)

    def val_dataloader(self):
        return loader(64)


class ByRule(Blocks):
    def __init__(self):
        Evaluated.__init__(self, "RMSprop", lr=0.01)


class Measured(Blocks):
    def __init__(self):
        super().__init__()
        kinds = (torchmetrics.Accuracy, torchmetrics.F1Score, torchmetrics.MatthewsCorrCoef)
        accuracy, f1, correlation = (kind("multiclass", num_classes=4, ignore_index=3) for kind in kinds)
        self.metrics = torchmetrics.MetricCollection([accuracy, f1])
        self.binary = torchmetrics.Accuracy("binary")
        self.correlation, self.mean = correlation, torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        self.log_dict(self.metrics(self(batch[0]), batch[1]), on_epoch=True)
        self.log("rate", self.lr_schedulers().get_last_lr()[0])
        self.log("binary", self.binary(self(batch[0])[:, 0], batch[1] % 2))
        self.mean.update(loss := self.loss(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.correlation.update(self(batch[0]), batch[1])
        self.log("correlation", self.correlation)


class WithBuffers(Normalized):
    train_dataloader, val_dataloader = Blocks.train_dataloader, Blocks.val_dataloader


class GainsBuffers(WithBuffers):
    """The step reads none of them, and must still copy them from the first rank."""

    def on_train_batch_start(self, batch, batch_idx):
        own = torch.tensor([batch_idx + self.global_rank / 2])
        if batch_idx == 6:
            self.add_module("late", nn.Module())
        elif batch_idx in (12, 18):
            self.late.register_buffer("own", own)


class Ragged(Lora):
    def train_dataloader(self):
        rows = [torch.randint(1, 16, (2, length)) for length in [3, 5, 9, 4, 11, 7, 12, 10] * 4]
        batches = [{"input_ids": each, "attention_mask": each * 0 + 1, "labels": each + 0} for each in rows]
        return DataLoader(batches, batch_size=None)


# The module, the strategy's options and the Trainer's.
ON_ONE_RANK = {
    "accumulation and clipping": (Blocks, {}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
    "torchmetrics": (Measured, {}, {}),
    "bf16-mixed": (Blocks, {}, {"precision": "bf16-mixed"}),
    "bf16-true": (Blocks, {}, {"precision": "bf16-true"}),
    "64-true": (Blocks, {}, {"precision": "64-true"}),
    "16-mixed": (Blocks, {}, {"precision": "16-mixed", "gradient_clip_val": 0.1}),
    "a rule with no kernel": (ByRule, {"skip_nonfinite": True}, {}),
    "dropout under activation checkpointing": (Blocks, {"activation_checkpointing": True}, {}),
    "LoRA": (Lora, {}, {}),
    "pad_to_buckets": (Ragged, {"pad_to_buckets": [8, 16]}, {}),
    "manual optimization": (Adversarial, {}, {}),
}
SMALL_BUCKETS = {"bucket_cap_mb": 300 / 2**20}
ON_TWO_RANKS = {
    "buckets": (Blocks, SMALL_BUCKETS | {"skip_nonfinite": True}, {"accumulate_grad_batches": 2}),
    "synchronized batch norm": (WithBuffers, {}, {"sync_batchnorm": True}),
    "buffers that come later": (GainsBuffers, {}, {}),
    "ZeRO": (Blocks, SMALL_BUCKETS | {"zero": True}, {"gradient_clip_val": 0.1}),
    "full sharding": (Blocks, {"fsdp": True}, {"gradient_clip_val": 0.1, "precision": "bf16-mixed"}),
    "full sharding, checkpointed": (
        Blocks,
        {"fsdp": True, "activation_checkpointing": True},
        {"accumulate_grad_batches": 2},
    ),
}


def is_replayed(name):
    make, strategy, options = (ON_ONE_RANK | ON_TWO_RANKS)[name]
    L.seed_everything(0, verbose=False)
    start, outcomes, pool = make(), [], job.current().backend.runtime.pool
    launches = pool and pool.driver.replays
    for replay in (False, "auto"):
        L.seed_everything(0, verbose=False)
        fitter = trainer(strategy | {"replay": replay}, 1 + (name in ON_TWO_RANKS), **options)
        fitter.fit(module := copy.deepcopy(start).train())
        outcomes.append((module.state_dict(), getattr(module, "seen", None), dict(fitter.callback_metrics)))
    assert_close(*outcomes, 0)
    report = fitter.strategy.report()
    assert report["replayed_share"] >= 0.5 and not report["not_replayed"], report
    assert pool is None or pool.driver.replays > launches


test_on_one_rank = scenarios(is_replayed, ON_ONE_RANK)
test_on_two_ranks = scenarios(is_replayed, ON_TWO_RANKS, 2)


class ByEpoch(Blocks):
    has_warned = False

    def training_step(self, batch, batch_idx):
        if not self.has_warned:  # It ends the first call's recording before the backward pass.
            self.has_warned = print("As a library's warning that is given once.") is None
        self.log("loss", loss := self.loss(batch))
        return loss * (0.5 if self.current_epoch == 2 else 1.0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 4 == 3:  # Lightning remembers which hook logged last.
            self.log("in_a_hook", 1.0)

    def on_train_epoch_end(self):
        copy.deepcopy(self.net)  # As a checkpoint's pickling does, it leaves a cache in each class.


def epochs(rank):
    outcomes, observed, stock = [], [], Runner._capture
    Runner._capture = lambda self, call: observed.append(call.number) or stock(self, call)
    for replay in (False, "auto"):
        for cls in (nn.Linear, nn.Sequential):
            if "__slotnames__" in vars(cls):
                del cls.__slotnames__
        L.seed_everything(0, verbose=False)
        fitter = trainer({"replay": replay}, 1, max_epochs=4, num_sanity_val_steps=2)
        fitter.fit(module := ByEpoch(), loader(38), loader(22))
        outcomes.append(module.state_dict())
    assert_close(*outcomes, 0)
    return observed


def test_later_epochs_and_their_first_and_last_batches_are_not_recorded_again():
    # Training's first three calls, two of validation, and two for the branch that the third epoch takes.
    assert run_ranks(epochs, 1) == [[0, 1, 2, 10, 10, 21, 22]]
