"""Logged values meet their own key on other ranks, and can be read in the step that logs them."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import ddpx
from tests.harness import environments, run_processes, run_ranks, show
from tests.lightning.modules import REPLAYED, TRACED, Classifier, compare_with_ddp, loader, trainer

VALUES = {"cats": 1.0, "dogs": 100.0, "owls": 7.0}


class Counting(Classifier):
    def __init__(self, keys, **options):
        super().__init__()
        self.keys, self.options = keys, options
        self.means = torch.nn.ModuleDict({key: MeanMetric(nan_strategy="disable") for key in VALUES})

    def validation_step(self, batch, batch_idx):
        for key in self.keys[self.global_rank]:
            value = batch[0].sum() * 0 + VALUES[key] + self.global_rank
            self.log(key, value, sync_dist=True, **self.options)
            self.means[key].update(value)
            self.log(f"mean of {key}", self.means[key])

    def training_step(self, batch, batch_idx):
        for key in self.keys[self.global_rank]:
            self.log(key, batch[0].sum() * 0 + VALUES[key], sync_dist=True, **self.options)
        return self.loss(batch)


def in_another_order(_):
    keys = [["cats", "dogs"], ["dogs", "cats"]]
    (found,) = trainer(TRACED).validate(Counting(keys), loader(16), verbose=False)
    assert found == {"cats": 1.5, "dogs": 100.5, "mean of cats": 1.5, "mean of dogs": 100.5}
    for how, times in (("sum", 2), ("max", 1), ("mean", 1)):
        (fitter := trainer(REPLAYED)).fit(Counting([keys[0]] * 2, reduce_fx=how), loader(64))
        assert fitter.callback_metrics == {"cats": times, "dogs": 100 * times}


@pytest.mark.contract
def test_an_epochs_values_are_matched_by_name():
    run_ranks(in_another_order, 2)


def mismatched(_, stage, keys, options):
    fitter = trainer(REPLAYED)
    getattr(fitter, stage)(Counting(keys, **options), loader(16))
    fitter.strategy.barrier()


@pytest.mark.parametrize(
    ("stage", "keys", "options", "message"),
    [
        ("validate", [["cats", "owls"], ["owls", "dogs"]], {}, "rank 1: dogs, mean of dogs"),
        ("validate", [["cats"], []], {}, "This rank logged cats"),
        ("fit", [["cats", "dogs"], ["dogs", "cats"]], {"reduce_fx": "max"}, "This rank logged 'cats' at"),
        ("fit", [["cats"], ["dogs"]], {}, "This rank logged 'cats' at"),
    ],
)
@pytest.mark.contract
def test_other_keys_are_refused_by_name(stage, keys, options, message):
    outcomes = run_processes(mismatched, environments(2), stage, keys, options, join=True)
    assert message in (outcomes[0].error or ""), show(outcomes)


class Reading(Classifier):
    def training_step(self, batch, batch_idx):
        before = self.trainer.callback_metrics.get("size", 0.5)
        self.log("size", batch[0].abs().mean(), on_epoch=True, prog_bar=True, sync_dist=True)
        now = self.trainer.callback_metrics["size"] + self.trainer.logged_metrics["size_step"]
        return self.loss(batch) * (now + self.trainer.progress_bar_metrics["size_step"] - before)


def reading(_):
    fits = compare_with_ddp(Reading, lambda: [loader(64)], [TRACED, REPLAYED])
    assert [fitter.strategy.report()["graph_cuts"] for _, fitter in fits[1:]] == [[]] * len(fits[1:])


@pytest.mark.contract
def test_a_step_sees_what_it_has_just_logged_with_no_cut():
    run_ranks(reading, 2, join=False)


class FixedNoise(Classifier):
    def on_validation_start(self):
        torch.manual_seed(5)
        self.drawn = []

    def validation_step(self, batch, batch_idx):
        return torch.rand(3, device=self.device)

    def on_validation_batch_end(self, outputs, *_):
        self.drawn.append(outputs.tolist())

    def on_validation_end(self):
        self.history = [*getattr(self, "history", []), self.drawn]


def fixed_noise(_):
    L.seed_everything(0, verbose=False)
    trainer(ddpx.DDPXStrategy(replay=True), 1, max_epochs=2).fit(
        module := FixedNoise(), loader(8), DataLoader(range(8))
    )
    first, second = module.history
    assert first == second and len(set(map(tuple, first))) == 8


def test_seeding_in_a_hook_fixes_the_noise_of_the_steps_after_it():
    run_ranks(fixed_noise, 1)
