"""torchmetrics with its default arguments."""

import warnings

import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader

from tests.harness import run_ranks
from tests.lightning.modules import REPLAYED, TRACED, Classifier, compare_with_ddp, dataset, loader, trainer


class Measured(Classifier):
    def __init__(self):
        super().__init__()
        classes = {"task": "multiclass", "num_classes": 4}
        self.accuracy, self.binary = tm.Accuracy(**classes), tm.F1Score("binary")
        self.mean, self.best = tm.MeanMetric(), tm.MaxMetric()
        self.several = tm.MetricCollection(
            [tm.F1Score(**classes, average="macro"), tm.Precision(**classes, average="macro")]
        )
        self.ignoring = tm.MetricCollection(
            {
                "micro": tm.Specificity(**classes, ignore_index=0),
                "macro": tm.Specificity(**classes, average="macro", ignore_index=2),
                "overlap": tm.JaccardIndex(**classes, ignore_index=1),
            },
            compute_groups=False,
        )
        self.area, self.confusion = tm.AUROC(**classes), tm.ConfusionMatrix(**classes)
        self.binned = tm.AveragePrecision(**classes, thresholds=5)

    def training_step(self, batch, batch_idx):
        logits, loss = self(batch[0]), self.loss(batch)
        self.log("accuracy", self.accuracy(logits, batch[1]), sync_dist=True)
        self.log_dict(self.ignoring(logits, batch[1]), on_epoch=True, sync_dist=True)
        self.binary(logits[:, 0], batch[1] % 2)
        self.mean(torch.where(batch[1] == 0, torch.nan, loss.detach()))
        self.log_dict({"binary": self.binary, "mean": self.mean}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        for metric in (self.several, self.area, self.confusion, self.binned):
            metric.update(self(batch[0]), batch[1])
        self.log_dict({"area": self.area, "binned": self.binned})

    def on_validation_epoch_end(self):
        self.log_dict(values := self.several.compute())
        self.best(values["MulticlassF1Score"])
        self.log("best", self.best.compute())
        self.matrix = self.confusion.compute()
        assert self.matrix.device == self.device
        self.several.reset()


def measures(rank):
    fits = compare_with_ddp(
        Measured,
        lambda: [loader(80), loader(32)],
        [TRACED, REPLAYED],
        options=lambda: {"max_epochs": 2},
        extra=lambda module: module.matrix,
    )
    for _, fitter in fits[1:]:
        report = fitter.strategy.report()
        assert not report["graph_cuts"]
        assert report["compiles"] - sum(graph["compiles"] for graph in report["graphs"]) <= 2
        assert all(graph["expected"] for graph in report["graphs"]), report["graphs"]
    assert report["replayed_calls"] and not report["not_replayed"], report["not_replayed"]


def test_default_metrics_give_ddps_values_with_no_cut_and_few_compiles():
    run_ranks(measures, 2, join=False)


def refuses(rank):
    class Checking(Classifier):
        def __init__(self, metric, arguments):
            super().__init__()
            self.metric, self.arguments = metric, arguments

        def training_step(self, batch):
            logits = self(batch[0])
            self.metric.update(*self.arguments(logits, batch[1]))
            return logits.sum()

    inputs, labels = dataset(48).tensors
    labels = labels % 2
    labels[30] = 7  # In a batch that is replayed.
    data = DataLoader(list(zip(inputs, labels, strict=True)), 4)

    def nan_at_7(logits, labels):
        return [torch.where(labels == 7, torch.nan, 1.0)]

    for strategy in (TRACED, REPLAYED):
        with pytest.raises(RuntimeError, match=r"following values in `target`: tensor\(\[.*7\]\)"):
            trainer(strategy, 1).fit(Checking(tm.Accuracy("binary"), lambda x, y: (x[:, 0], y)), data)
    with pytest.raises(RuntimeError, match="`nan` values"):
        trainer(TRACED, 1).fit(Checking(tm.SumMetric("error"), nan_at_7), data)
    with warnings.catch_warnings(record=True, action="always") as said:
        trainer(TRACED, 1).fit(module := Checking(tm.SumMetric(), nan_at_7), data)
    assert module.metric.compute() == 47 and any("`nan` values" in str(each.message) for each in said)
    with pytest.raises(ValueError, match="equal to number of classes") as raised:
        trainer(TRACED, 1).fit(Checking(tm.Accuracy("multiclass", num_classes=9), lambda *both: both), data)
    assert any("self.metric.update" in str(entry.statement) for entry in raised.traceback)


def test_bad_labels_shapes_and_nans_still_raise():
    run_ranks(refuses, 1, join=False)
