"""However and wherever a run stops, its weights, hooks and rows of metrics end as the unbroken run's."""

import functools
import itertools
import traceback
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

import ddpx
from ddpx.lightning import accumulated
from tests.harness import assert_close, run_ranks
from tests.lightning import resume_samples, stopping
from tests.lightning.modules import REPLAYED, Classifier, loader, trainer
from tests.lightning.stopping import EACH, IN_TURN, LOADERS, PAIRS, VALIDATIONS, WAYS, Case
from tests.lightning.test_checkpoints import Listed

AT_A_BATCH = WAYS[0]


def failures_of(_, cases):
    failures = {}
    for case, series in cases:
        try:
            stopping.check(case, series)
        except AssertionError:
            failures[case] = traceback.format_exc()
            if torch.distributed.get_world_size() > 1:
                raise
    return failures


def check(cases, ranks=1, deadline=600):
    failures, *_ = run_ranks(failures_of, ranks, list(cases), deadline=deadline)
    assert not failures, "\n".join(f"{case}\n{error}" for case, error in failures.items())


def mixed(loaders, ways):
    """Accumulation and validation take turns."""
    settings = itertools.cycle(itertools.product(VALIDATIONS, (1, 2)))
    pairs = zip(loaders, ways, strict=False)
    return [
        Case(*pair, number, validation) for pair, (validation, number) in zip(pairs, settings, strict=False)
    ]


@pytest.mark.eager
def test_each_way_of_stopping_after_every_batch():
    settings = ((1, "every 2 epochs"), (2, "each epoch"), (2, "every 2 batches"))
    check((Case("shuffled", way, *each), IN_TURN) for way in WAYS for each in settings)


@pytest.mark.eager
def test_each_kind_of_loader_stopped_after_every_batch():
    pytest.importorskip("datasets")
    check((case, IN_TURN) for case in mixed(LOADERS, itertools.repeat(AT_A_BATCH)))


@pytest.mark.eager
def test_a_stop_at_every_batch_and_then_at_every_later_one():
    pytest.importorskip("datasets")
    check([(Case("datasets, no set_epoch", AT_A_BATCH, 2, "every 2 batches"), EACH + PAIRS)])


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.parametrize("name", LOADERS)
def test_every_pair_of_stops_for_every_loader(name):
    pytest.importorskip("datasets")
    number = list(LOADERS).index(name)
    cases = mixed(itertools.repeat(name), WAYS[number % 3 :] + WAYS[: number % 3])
    paired = cases.pop(number % len(cases))
    check([(paired, EACH + PAIRS), *((case, IN_TURN) for case in cases)])


@pytest.mark.eager
def test_two_ranks_in_each_layout():
    cases = [
        Case("shuffled", AT_A_BATCH, 2),
        Case("ddpx's stream", "should_stop", 2, "every 2 batches", (("zero", True),)),
        Case("stateful", AT_A_BATCH, 2, "each epoch", (("fsdp", True),)),
        Case("iterable", "should_stop, saved after fit", 2, strategy=(("fsdp", True), ("single_file", True))),
    ]
    check(((case, [(1, 3)]) for case in cases), ranks=2)


def test_on_xla():
    check([(Case("shuffled", AT_A_BATCH, 2, strategy=tuple(REPLAYED.items())), [(1, 3, 5)])])


def averaged_gradients(rank):
    def fit(devices, *callbacks, source=None):
        options = {"accumulate_grad_batches": 2, "callbacks": list(callbacks), "enable_checkpointing": True}
        batches = [loader(16).dataset[start : start + 4] for start in range(0, 16, 4)]
        own = [tuple(each[rank % devices :: devices] for each in batch) for batch in batches]
        trainer(REPLAYED, devices, **options).fit(module := Classifier(), Listed(own), ckpt_path=source)
        return module.state_dict()

    for most, devices in ((0, 2), (accumulated.MOST_GRADIENT_BYTES, 1)):
        accumulated.MOST_GRADIENT_BYTES = most
        expected, saved = fit(2, stopping.AtBatch(3)), torch.load("run/last.ckpt")["ddpx"]
        assert bool(saved["gradients"]) != bool(saved["ranks"][1]["gradients"]) == bool(most)
        assert_close(fit(devices, ModelCheckpoint(save_top_k=0), source="run/last.ckpt"), expected, 1e-6)


@pytest.mark.eager
def test_large_gradients_and_those_of_another_world_size_resume_as_their_mean():
    run_ranks(averaged_gradients, 2)


def stored_samples(_):
    fit = functools.partial(resume_samples.fit, enable_checkpointing=False)
    expected = {is_stateful: fit(is_stateful).state_dict() for is_stateful in (False, True)}
    files = sorted(Path(__file__).parent.glob("resume_*/*.ckpt"))
    assert len(files) == 8
    for file in files:
        module = fit(is_stateful := file.stem == "stateful", source=file)
        print(file, flush=True)
        assert_close(module.state_dict(), expected[is_stateful])
        assert module.validations == (1 if file.stem == "epoch_end" else 2)
    newer = torch.load(files[-1])
    newer["ddpx"]["resume_version"] += 1
    torch.save(newer, "newer.ckpt")
    with pytest.raises(ddpx.DDPXError, match=r"newer\.ckpt.*format 3"):
        fit(True, source="newer.ckpt")


@pytest.mark.eager
def test_the_checkpoints_of_every_release_resume():
    run_ranks(stored_samples, 1)


def csv_files(_):
    def fit(epochs, source=None):
        fitter = trainer(REPLAYED, 1, max_epochs=epochs, logger=CSVLogger(".", "", "logs"))
        fitter.fit(Classifier(), loader(8), ckpt_path=source)
        fitter.save_checkpoint(f"{epochs}.ckpt")
        return Path("logs/metrics.csv").read_text()

    one, three = fit(1), fit(3)
    assert three.startswith(one) and three != one
    with pytest.raises(ddpx.DDPXError):
        fit(3, "absent.ckpt")
    assert fit(3, "3.ckpt") == three
    assert fit(1) == one  # As in Lightning, a new run replaces the file.


@pytest.mark.eager
def test_a_resume_that_fails_or_has_nothing_to_do_keeps_a_csv_loggers_file():
    run_ranks(csv_files, 1)


class Manual(Classifier):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Alternating(Classifier):
    """One optimizer steps at every batch, while the other's gradients accumulate."""

    automatic_optimization = False

    def configure_optimizers(self):
        first, *others = self.parameters()
        return torch.optim.SGD([first], 0.1), torch.optim.SGD(others, 0.1)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
            optimizer.step()
            optimizer.zero_grad()


class Fetching(Classifier):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0]) + self.loss(next(dataloader_iter)[0])


class Skipping(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


class Freezing(Classifier):
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch != 1)


class SavingInEveryHook(L.Callback):
    def __init__(self):
        self.files = []

    def save(self, trainer, *_):
        self.files.append(f"{len(self.files)}.ckpt")
        trainer.save_checkpoint(self.files[-1])

    on_train_start = on_train_epoch_start = on_train_batch_start = on_train_batch_end = save
    on_train_epoch_end = on_train_end = save


def other_loops(_):
    def fit(kind, *callbacks, source=None):
        L.seed_everything(0, verbose=False)
        if kind is Classifier:
            callbacks = GradientAccumulationScheduler({0: 1, 1: 2}), TQDMProgressBar(), *callbacks
        options = {"callbacks": list(callbacks), "enable_progress_bar": kind is Classifier}
        fitter = trainer(REPLAYED, 1, max_epochs=2, **options)
        fitter.fit(module := kind(), loader(16, shuffle=True), ckpt_path=source)
        return module.state_dict()

    for kind in (Manual, Alternating, Fetching, Skipping, Freezing, Classifier):
        expected = fit(kind, saver := SavingInEveryHook())
        for file in saver.files:
            print(kind.__name__, file, flush=True)
            assert_close(fit(kind, source=file), expected, 0)


@pytest.mark.eager
def test_a_checkpoint_from_any_hook_of_other_kinds_of_loop():
    run_ranks(other_loops, 1)
