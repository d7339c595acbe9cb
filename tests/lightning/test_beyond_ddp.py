"""What ddpx does that DDP does not, and a Trainer's life from one call to the next."""

import os
import re
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn

import ddpx
from tests.harness import assert_close, environments, is_xla, run_processes, run_ranks, show
from tests.lightning.modules import (
    REPLAYED,
    TRACED,
    ZERO_REPLAYED,
    Classifier,
    Dropping,
    Evaluated,
    PerBatch,
    dataset,
    loader,
    trainer,
)


def counts_each_sample_once(rank, world_size):
    class Counting(Evaluated):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanSquaredError()

        def test_step(self, batch, batch_idx):
            self.error.update(self(batch[0])[:, 0], batch[0][:, 0])
            self.log("error", self.error)
            self.log("loss", self.loss(batch), on_step=True, on_epoch=True, sync_dist=True)
            self.log("samples", torch.ones_like(batch[0][:, 0]).sum(), reduce_fx="sum", sync_dist=True)

    module, (inputs, labels) = Counting(), dataset(7).tensors
    expected = {"loss_epoch": module.loss((inputs, labels)).item(), "samples": 7.0}
    expected["error"] = (module(inputs)[:, 0] - inputs[:, 0]).square().mean().item()
    for batch_size in (1, 3):  # With 1, the ranks get different numbers of batches.
        (metrics,) = trainer(REPLAYED, world_size).test(module, loader(7, batch_size), verbose=False)
        assert metrics == pytest.approx(expected, abs=1e-6)

    class Gathering(Evaluated):
        def test_step(self, batch, batch_idx):
            self.log("rows", float(self.all_gather(batch[1]).numel()))

    (metrics,) = trainer(TRACED, world_size).test(Gathering(), loader(7, 7), verbose=False)
    assert metrics == {"rows": 6 + world_size}  # Padded, as under DDP.


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.contract
def test_evaluation_counts_each_sample_once(world_size):
    run_ranks(counts_each_sample_once, world_size, world_size)


def skips_nonfinite_steps(rank):
    inputs, labels = dataset(64).tensors
    good = list(zip(inputs[rank::2].split(4), labels[rank::2].split(4), strict=True))
    bad = (good[0][0] * (torch.inf if rank else 1), good[0][1])

    class Unscheduled(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    clipped = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    trainer(TRACED, **clipped).fit(expected := Unscheduled(), iter(good))
    for strategy in (TRACED, ZERO_REPLAYED):
        counter = PerBatch()
        fitter = trainer(strategy | {"skip_nonfinite": True}, callbacks=[counter], **clipped)
        fitter.fit(module := Unscheduled(), iter([bad, *good[:5], bad, *good[5:]]))
        assert_close(module.state_dict(), expected.state_dict(), 1e-6)
        assert fitter.strategy.report()["skipped_steps"] == 2
        assert (counter.compiles[-1], counter.executions[-1]) == (1, 10) or not is_xla()


@pytest.mark.contract
def test_steps_with_nonfinite_gradients_are_skipped_on_all_ranks():
    run_ranks(skips_nonfinite_steps, 2)


def seeds(rank):
    class Masks(Dropping):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "mask": self.net[1](torch.ones(64, device=self.device))}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            masks.append(tuple(outputs["mask"].tolist()))
            order.append(batch[0][0, 0].item())

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + torch.randn_like(batch[0]), batch[1]]

        def predict_step(self, batch):
            return torch.rand_like(batch[0])

    runs = []
    for seed, strategy in [(1, TRACED), (1, REPLAYED), (2, REPLAYED)]:
        masks, order, module = [], [], Masks()
        L.seed_everything(seed, verbose=False)
        trainer(strategy, max_epochs=2).fit(module, loader(64, shuffle=True))
        runs.append((masks, order, module.net[0].weight.tolist()))
    assert runs[0] == runs[1]
    assert all(first != second for first, second in zip(runs[1], runs[2], strict=True))
    assert runs[0][1][:8] != runs[0][1][8:]
    del os.environ["PL_GLOBAL_SEED"]
    assert not torch.equal(*(trainer(TRACED).predict(module, loader(8))[0] for _ in range(2)))
    return runs[0][0]


def test_a_seed_repeats_a_run_while_dropout_differs_by_rank_and_step():
    first, second = run_ranks(seeds, 2)
    assert len({*first, *second}) == 32


def one_trainer_many_calls(rank):
    module, fitter = Evaluated(), trainer(ZERO_REPLAYED)
    inputs, labels = dataset(14).tensors
    fitter.fit(module, loader(48))
    loss = module.loss((inputs, labels)).item()  # On the CPU again.
    assert fitter.validate(module, loader(14), verbose=False) == [{"val_loss": pytest.approx(loss, abs=1e-6)}]
    assert fitter.test(module, loader(14), verbose=False) == [{"test_loss": pytest.approx(loss, abs=1e-6)}]
    assert_close(torch.cat(fitter.predict(module, loader(14))), module(inputs[rank::2]).detach())
    fitter.fit_loop.max_epochs = 2
    fitter.fit(module, loader(48))
    assert fitter.global_step == 12 and module.loss((inputs, labels)).item() != loss
    assert trainer(TRACED, 1).test(module, loader(14), verbose=False)[0]["test_loss"] == pytest.approx(
        module.loss((inputs, labels)).item(), abs=1e-6
    )


@pytest.mark.contract
def test_fit_validate_test_predict_and_fit_again_on_one_trainer():
    run_ranks(one_trainer_many_calls, 2)


def explains(rank):
    class Branching(Classifier):
        depth = 0

        def on_train_batch_start(self, batch, batch_idx):
            self.depth = batch_idx // 2

        def training_step(self, batch, batch_idx):
            loss = self(batch["ids"]).mean()
            return loss.sin() if self.depth else loss

    batches = [{"ids": torch.ones(3, length, 8)} for length in (4, 4, 4, 5, 5, 5)]
    options = {"hlo_dir": "hlo", "profile_dir": "profile"}
    fitter = trainer(options, 1)
    fitter.fit(Branching(), iter(batches[:3] + batches[2:]))
    report = fitter.strategy.report()
    assert [graph["step"] for graph in report["graphs"]] == [0, 2, 4]
    first, branch, shape = (graph["reason"] for graph in report["graphs"])
    assert first == "first call" and shape.startswith('batch["ids"] changed from (3, 4, 8) to (3, 5, 8). Pad')
    assert re.fullmatch(r"self.depth changed from 0 to 1; .*test_beyond_ddp.py:\d+ now calls sin", branch)
    assert report["samples_per_second"] > 0 and all(seconds > 0 for seconds in report["seconds"].values())
    assert len(list(Path("hlo/rank0").glob("*.hlo"))) == 3 and list(Path("profile").rglob("*.xplane.pb"))
    with pytest.raises(
        ddpx.DDPXError, match=r'step 1: batch\["ids"\] changed from \(3, 6, 8\) to \(3, 7, 8\)'
    ):
        trainer({"strict": True}, 1).fit(Branching(), iter([{"ids": torch.ones(3, n, 8)} for n in (6, 7, 7)]))


def test_each_compile_is_explained_once_with_its_step_and_cause():
    (outcome,) = outcomes = run_processes(explains, environments(1))
    assert outcome.exit_code == 0, show(outcomes)
    assert outcome.output.count("compiled again at step 2: self.depth changed from 0 to 1") == 1
    assert re.search(r"samples/s.*compile .*data wait", outcome.output)


def names_cuts(rank):
    class Cutting(Classifier):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("total", self.all_gather(loss).sum())
            if self.global_rank == 0 and loss.item() < 0:  # The read.
                raise AssertionError
            self.accuracy.update(self(batch[0]).argmax(1), batch[1])  # The metric.
            return loss + 0 * (batch[1] + 1).nonzero().sum()  # The fallback.

    trainer(TRACED).fit(expected := Classifier(), loader(24))
    fitter = trainer(REPLAYED)
    fitter.fit(module := Cutting(), loader(24))
    assert_close(module.net.state_dict(), expected.net.state_dict())
    cuts, lines = "\n".join(fitter.strategy.report()["graph_cuts"]), Path(__file__).read_text().splitlines()
    named = {
        lines[int(number) - 1].split("# ")[-1]: text
        for number, text in re.findall(r"ddp\.py:(\d+) (.*)", cuts)
    }
    assert "The metric." not in named and "aten::nonzero" in named["The fallback."]
    assert ("reads a value" in named.get("The read.", "")) == (rank == 0)
    with pytest.raises(ddpx.DDPXError, match=r"test_beyond_ddp\.py:\d+ .*strict=True"):
        trainer({"strict": True}).fit(Cutting(), loader(24))


def test_cuts_and_fallbacks_are_named_by_line_and_training_stays_correct():
    run_ranks(names_cuts, 2)


def refusals(rank):
    class Lion(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter.data.sub_(self.param_groups[0]["lr"] * parameter.grad.sign())

    torch.optim.Lion = Lion
    sparse = Classifier()
    sparse.table = nn.Embedding(2, 2, sparse=True)
    for module, strategy, cause in [
        (Classifier("LBFGS", lr=1), TRACED, "LBFGS"),
        (Classifier("Adafactor", lr=1), {"zero": True}, "ZeRO cannot shard Adafactor"),
        (Classifier("Lion", lr=1), {"zero": True}, "ZeRO cannot shard Lion"),
        (Classifier("Lion", lr=1), {"skip_nonfinite": True}, "skip_nonfinite .* Lion"),
        (Classifier(), {"cache_dir": "/dev/null/cache"}, "cache_dir"),
        (sparse, TRACED, "table has sparse=True"),
    ]:
        with pytest.raises(ddpx.DDPXError, match=cause):
            trainer(strategy, 1).fit(module, loader(8))
    expected, module = Classifier("Lion", lr=0.01), Classifier("Lion", lr=0.01)
    trainer("auto", 1).fit(expected, iter(loader(40)))
    trainer(REPLAYED, 1).fit(module, iter(loader(40)))
    assert_close(module.state_dict(), expected.state_dict())


def test_what_cannot_work_is_refused_by_name_and_other_optimizers_run_as_written():
    run_ranks(refusals, 1, join=False)


def label_out_of_range(rank, bad_batch):
    class Wide(Classifier):
        def layers(self):
            return nn.Linear(8, 8192)  # Enough for the loss to go to ATen's kernel, which checks labels.

    data = loader(48)
    data.dataset.tensors[1][4 * bad_batch] = 9000
    with pytest.raises(ddpx.DDPXError, match="Target 9000 is out of bounds"):
        trainer(REPLAYED, 1).fit(Wide(), data)


@pytest.mark.parametrize("bad_batch", [6, 11], ids=["replayed", "last"])
def test_an_operator_that_fails_on_the_device_raises_and_does_not_crash(bad_batch):
    run_ranks(label_out_of_range, 1, bad_batch)
