"""`compile=True` gives the numbers of `replay=False` to rounding, for a bounded number of compiles."""

import copy

import lightning as L
import pytest
import torch
from torch import nn

import ddpx
from ddpx.backends.native.capture.executable import Executable
from ddpx.collectives import job
from tests.harness import assert_close, run_processes, run_ranks
from tests.lightning.modules import trainer
from tests.native import test_replay, test_trainer
from tests.native.test_trainer import Blocks
from tests.scenarios import scenarios

pytestmark = [pytest.mark.eager, pytest.mark.parametrize("backend", ["native"], indirect=True)]


class Convolutions(Blocks):
    """With a view that a change of layout would break, and a dropout whose mask follows the layout."""

    def layers(self):
        images = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2, padding=1, bias=False), nn.BatchNorm2d(3)
        return nn.Sequential(*images, nn.ReLU(True), nn.Dropout(0.3), nn.Flatten(), nn.Linear(27, 4))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, 0.9)


def fit(start, strategy, wrap=lambda module: module, devices=1, **options):
    L.seed_everything(0, verbose=False)
    module = copy.deepcopy(start).train()
    (fitter := trainer(strategy, devices, **{"limit_val_batches": 0, "max_steps": 10} | options)).fit(
        wrap(module)
    )
    return module.state_dict(), fitter.strategy.report()


def convolutions(_):
    start = Convolutions()
    (expected, _), (actual, report) = fit(start, {"replay": False}), fit(start, {"compile": True})
    assert_close(actual, expected)
    assert (len(report["graphs"]), report["replayed_calls"], report["graph_cuts"]) == (1, 7, [])

    # A module under torch.compile asks for the same, which by now is in the cache.
    wrapped, report = fit(start, {}, torch.compile)
    assert_close(wrapped, actual, 0)
    assert report["compile_cache_hits"] == 1 and not torch._dynamo.utils.counters["stats"]["unique_graphs"]


def hazards(rank):
    plain_loop("a queue, a residue and twins")
    plain_loop("windows of slices")
    test_replay.failing_checks(rank)


def test_what_inductor_would_merge_drop_or_overwrite_is_as_in_eager():
    run_ranks(hazards, 1, deadline=300)


def test_a_compiled_step_has_eagers_dropout_and_numbers():
    run_ranks(convolutions, 1, deadline=300)


def many_lengths(_):
    ddpx.init(compile=True)
    compiles, layer = [], nn.Linear(2, 2)
    Executable.compile = lambda executable, name: compiles.append(setattr(executable, "is_compiled", True))
    step = ddpx.compile(torch.no_grad()(lambda rows: layer(rows).sum()))
    for call in range(3000):
        step(torch.ones(1 + call % 12, 2))
        assert len(compiles) <= 1 or call > 16 * 12
    assert len(compiles) == 8


def test_shapes_that_keep_changing_do_not_cost_a_compile_each():
    run_ranks(many_lengths, 1)


def starts(_):
    ddpx.init("cpu", backend="native", compile=True)


def test_a_missing_compiler_is_named_before_training():
    (outcome,) = run_processes(starts, [{"PATH": "/absent"}])
    assert "needs a C++ compiler. Run `apt install g++`" in outcome.error


def plain_loop(name):
    ddpx.init(compile=True)
    said, before = test_replay.notices(), job.current().backend.statistics()
    case = {"optimizer": lambda each: torch.optim.SGD(each, 0.05, 0.9)} | test_replay.REPLAYED[name][1]
    (expected, _), (actual, _) = (test_replay.plain_loop(mode, **case) for mode in (False, "auto"))
    assert_close(actual, expected)
    assert job.current().backend.statistics() != before and all("Compiling" in each for each in said), said


def in_a_trainer(name):
    make, strategy, options = (test_trainer.ON_ONE_RANK | test_trainer.ON_TWO_RANKS)[name]
    options = options | {"devices": 1 + (name in test_trainer.ON_TWO_RANKS), "precision": "32-true"}
    start = make()
    (expected, _), (actual, report) = (
        fit(start, strategy | own, **options) for own in ({"replay": False}, {"compile": True})
    )
    assert_close(actual, expected, 1e-4)
    assert report["graphs"] and not report["graph_cuts"], report


IN_A_LOOP = [
    *("an annealed weight", "a number is made a tensor", "checkpointing with dropout", "results are kept"),
    *("views are written to", "a mask picks what is assigned", "batches are slices", "batches are expanded"),
    *("data is replaced", "an LSTM", "another default dtype"),
]
IN_A_TRAINER = ["torchmetrics", "dropout under activation checkpointing", "LoRA"]
ON_TWO_RANKS = ["buckets", "ZeRO", "full sharding, checkpointed"]
test_in_a_loop = pytest.mark.slow(scenarios(plain_loop, IN_A_LOOP))
test_in_a_trainer = pytest.mark.slow(scenarios(in_a_trainer, IN_A_TRAINER))
test_on_two_ranks = pytest.mark.slow(scenarios(in_a_trainer, ON_TWO_RANKS, 2))
