"""Modules written for GPUs give under ddpx what they give under Lightning's `ddp`."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks, demos
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import ddpx
from tests.harness import assert_close, replays, run_ranks
from tests.lightning.modules import (
    REPLAYED,
    TRACED,
    ZERO,
    ZERO_REPLAYED,
    Classifier,
    Evaluated,
    Normalized,
    compare_with_ddp,
    dataset,
    loader,
    trainer,
)

FIND_UNUSED = {"find_unused_parameters": True}
CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def manual_optimization_with_two_optimizers(rank):
    class Adversarial(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.automatic_optimization = False
            self.maker, self.critic = nn.Linear(8, 8), nn.Linear(8, 1)

        def training_step(self, batch):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                with optimizer.toggle_model():
                    loss = F.softplus(sign * self.critic(self.maker(batch[0]))).mean()
                    optimizer.zero_grad()
                    self.manual_backward(loss)
                    self.clip_gradients(optimizer, 0.1, "norm" if sign == 1 else "value")
                    optimizer.step()
            self.log("loss", loss)

        def configure_optimizers(self):
            return torch.optim.Adam(self.maker.parameters(), 0.01), torch.optim.SGD(
                self.critic.parameters(), 0.1
            )

    oracle = "ddp_find_unused_parameters_true"
    fits = compare_with_ddp(Adversarial, lambda: [loader(80)], [TRACED, ZERO_REPLAYED], oracle=oracle)
    assert fits[-1][1].strategy.report()["replayed_calls"] > 0 or not replays()


@case
def hooks_see_averaged_gradients(rank):
    class Hooked(Classifier):
        def on_after_backward(self):
            self.log("norm", self.net[0].weight.grad.norm())

        def on_before_optimizer_step(self, optimizer):
            self.net[2].bias.grad.mul_(0.5)

    class OnOneRank(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.seen = [*getattr(module, "seen", []), module.net[0].bias.grad.cpu() if rank == 0 else None]

    compare_with_ddp(
        Hooked,
        lambda: [loader(64)],
        [ZERO_REPLAYED],
        options=lambda: {"callbacks": [OnOneRank()]},
        extra=lambda module: module.seen,
    )


@case
def unused_parameters(rank):
    class Branching(Classifier):
        def layers(self):
            return nn.ModuleList(nn.Linear(8, 4) for _ in range(4))

        def training_step(self, batch, batch_idx):
            sometimes = self.net[2](batch[0]) if batch_idx % 3 == 0 else 0
            return F.cross_entropy(self.net[rank](batch[0]) + sometimes, batch[1])

    def make():
        return Branching("AdamW", lr=0.05, weight_decay=0.5)

    variants = [REPLAYED | FIND_UNUSED, ZERO | FIND_UNUSED]
    fits = compare_with_ddp(make, lambda: [loader(56)], variants, oracle="ddp_find_unused_parameters_true")
    assert torch.equal(fits[-1][0].net[3].weight, make().net[3].weight)
    with pytest.raises(ddpx.DDPXError, match=r"did not use .*net\.3\.weight.*find_unused_parameters=True"):
        trainer(TRACED).fit(make(), loader(8))


@case
def layers_unfrozen_mid_run(rank):
    class Thawing(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(batch_idx >= 6)

    variants = [REPLAYED, ZERO]
    compare_with_ddp(
        lambda: Thawing("Adam", lr=0.02),
        lambda: [loader(96)],
        variants,
        oracle="ddp_find_unused_parameters_true",
    )

    # torch's DDP never reduces a layer that was frozen at the start. ddpx does.
    module = Thawing()
    module.net[0].requires_grad_(False)
    fitter = trainer(TRACED)
    fitter.fit(module, loader(96))
    assert torch.equal(*fitter.strategy.all_gather(module.net[0].weight))
    assert not torch.equal(module.net[0].weight, Thawing().net[0].weight)


@case
def logged_values_and_metrics(rank):
    class Logging(Normalized):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4, validate_args=False)
            self.values = torchmetrics.CatMetric(nan_strategy="disable")

        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            self.accuracy(logits, batch[1])
            self.log_dict({"accuracy": self.accuracy, "constant": 2.0}, on_epoch=True)
            for reduction in ("mean", "sum", "min", "max"):
                self.log(reduction, loss, prog_bar=True, on_epoch=True, sync_dist=True, reduce_fx=reduction)
            gathered = self.all_gather(logits, sync_grads=True)
            assert gathered.shape == (2, 4, 4)
            return loss + gathered.roll(1, 0)[rank].square().mean()

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.values.update(batch[0][: rank + 1, 0])

        def on_validation_epoch_end(self):
            self.all_values = self.values.compute().cpu()
            self.values.reset()

    fits = compare_with_ddp(
        Logging,
        lambda: [loader(64), loader(16)],
        [TRACED, REPLAYED],
        options=lambda: {"max_epochs": 2, "enable_progress_bar": True},
        extra=lambda module: module.all_values,
    )
    assert len(fits[-1][0].all_values) == 6
    assert fits[-1][1].strategy.report()["replayed_calls"] >= 6 or not replays()


@case
def built_in_callbacks(rank):
    class Plateauing(Evaluated):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.2)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    def options():
        chosen = [
            callbacks.EMAWeightAveraging(decay=0.9),
            callbacks.EarlyStopping("val_loss", min_delta=1.0, patience=3),
            callbacks.GradientAccumulationScheduler({1: 2, 3: 4}),
            callbacks.DeviceStatsMonitor(),
            callbacks.LearningRateMonitor(),
            callbacks.ModelCheckpoint(monitor="val_loss"),
        ]
        limits = {
            "max_epochs": 9,
            "max_time": {"hours": 1},
            "enable_checkpointing": True,
            "log_every_n_steps": 2,
        }
        return {"callbacks": chosen, "logger": CSVLogger("."), "profiler": "simple", **limits}

    fits = compare_with_ddp(Plateauing, lambda: [loader(64), loader(16)], [REPLAYED], options=options)
    assert fits[-1][1].current_epoch == 4
    assert fits[-1][1].optimizers[0].param_groups[0]["lr"] < 0.01
    assert rank or "bytes_used" in open(f"{fits[-1][1].logger.log_dir}/metrics.csv").readline()  # noqa: SIM115

    out_of_time = trainer(REPLAYED, max_epochs=99, max_time={"seconds": 0})
    out_of_time.fit(Classifier(), loader(64))
    assert out_of_time.global_step <= 1
    (profiled := trainer(REPLAYED, profiler=PyTorchProfiler("profile", "run"))).fit(Classifier(), loader(64))
    assert "ProfilerStep" in profiled.profiler.summary()


@case
def every_kind_of_data(rank):
    inputs, labels = dataset(48).tensors
    batches = [
        {"x": [inputs[i : i + 4]], "y": labels[i : i + 4], "id": f"n{i}"} for i in range(rank * 4, 48, 8)
    ]

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(batches)

    class Nested(Classifier):
        def training_step(self, batch, batch_idx):
            assert all(isinstance(part["id"], str) for part in batch.values())
            return sum(self.loss((part["x"][0], part["y"])) for part in batch.values())

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", self.loss(batch), sync_dist=True)

    def loaders():
        several = {
            "list": DataLoader(batches, None),
            "generator": (batch for batch in batches),
            "stream": DataLoader(Stream(), None),
        }
        return several, [loader(8), loader(12, 2)]

    compare_with_ddp(Nested, loaders, [TRACED, REPLAYED])


@case
def lightnings_own_demos(rank):
    def boring():
        torch.manual_seed(0)
        return demos.BoringModel()

    def data():
        return [DataLoader(demos.boring_classes.RandomDataset(32, 24), 2) for _ in range(2)]

    compare_with_ddp(boring, data, [REPLAYED])


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
@pytest.mark.contract
def test_same_as_ddp(function):
    run_ranks(function, 2, join=False)


def synchronized_batch_norm(rank):
    class Global(Normalized):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

    inputs, labels = dataset(80).tensors
    batches = list(zip((inputs * 2 + 1).split(8), labels.split(8), strict=True))
    reference = Global()
    setup = reference.configure_optimizers()
    for batch in batches:
        setup["optimizer"].zero_grad()
        reference.loss(batch).backward()
        setup["optimizer"].step()
        setup["lr_scheduler"]["scheduler"].step()
    module = Global()
    fitter = trainer(ZERO_REPLAYED, sync_batchnorm=True, limit_val_batches=0)
    fitter.fit(module, ((x[rank::2], y[rank::2]) for x, y in batches))
    assert_close(module.state_dict(), reference.state_dict())
    assert "forward" not in vars(module.net[1])


@pytest.mark.contract
def test_synchronized_batch_norm_is_batch_norm_over_the_global_batch():
    run_ranks(synchronized_batch_norm, 2)


def activation_checkpointing(rank):
    class Recomputing(Classifier):
        def __init__(self, reentrant):
            super().__init__()
            self.reentrant = reentrant

        def layers(self):
            return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 4), nn.Dropout(0.5), nn.Tanh()))

        def forward(self, inputs):
            if self.reentrant is None:
                return self.net(inputs)
            return checkpoint(self.net[1], self.net[0](inputs), use_reentrant=self.reentrant)

    weights = {}
    for reentrant, strategy in [(None, TRACED), (True, TRACED), (False, REPLAYED)]:
        module = Recomputing(reentrant)
        trainer(strategy | {"hlo_dir": f"hlo{reentrant}"}).fit(module, loader(64))
        weights[reentrant] = module.state_dict()
        graph = open(f"hlo{reentrant}/rank{rank}/training_step_1.hlo").read()  # noqa: SIM115
        assert ("opt-barrier" in graph, graph.count(" tanh(")) == (
            (False, 1) if reentrant is None else (True, 2)
        )
    assert_close(weights[True], weights[None])
    assert_close(weights[False], weights[None])


def test_activation_checkpointing_recomputes_with_the_same_dropout_mask():
    run_ranks(activation_checkpointing, 2)


def returning_none(rank):
    class Skipping(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 2 else self.loss(batch)

    compare_with_ddp(Skipping, lambda: [loader(48)], [REPLAYED], devices=1)


@pytest.mark.contract
def test_a_step_that_returns_none_is_skipped():
    run_ranks(returning_none, 1, join=False)
