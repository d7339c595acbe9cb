"""A resumed run ends where an unbroken one with its `EarlyStopping` does, whichever checkpoint it is from."""

import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.loggers import CSVLogger

from tests.cli.commands import rows, summary
from tests.cli.test_whole_job import EAGER, train
from tests.harness import assert_close, run_ranks
from tests.lightning.modules import REPLAYED, Classifier, loader, trainer

pytestmark = pytest.mark.eager
# By step. An epoch has four.
SCORES = [9, 9, 5, 5, 5, 5, 6, 6, 6, 6, 4, 4, 4, *[7] * 30]
MID_EPOCH = {"val_check_interval": 2}
# Lightning logs every step while it holds a stop back.
HELD_BACK = MID_EPOCH | {"min_steps": 11, "log_every_n_steps": 1}
# The Trainer's options, the callback's at first, the step at which that stops, and the callback's later on.
CASES = {
    "at an epoch's end": ({}, {"patience": 1}, 8, {"patience": 2}),
    "in mid-epoch": (MID_EPOCH, {"patience": 2}, 6, {"patience": 4}),
    "at a threshold": (MID_EPOCH, {"stopping_threshold": 5.5}, 2, {"stopping_threshold": 4.5, "patience": 9}),
    "held back past a better score": (HELD_BACK, {"patience": 1}, 11, {"patience": 4}),
}


class Scored(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("score", float(SCORES[self.global_step]))

    def on_train_epoch_end(self):
        self.log("ended_at", float(self.global_step))
        if self.scales:
            next(self.parameters()).data.mul_(0.9)


class Saving(Checkpoint):
    def __init__(self):
        self.files = []

    def save(self, trainer, *_):
        self.files.append(f"{len(self.files)}.ckpt")
        trainer.save_checkpoint(self.files[-1])

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = save


def fit(options, settings, source=None, saver=None, scales=False):
    L.seed_everything(0, verbose=False)
    (module := Scored()).scales = scales
    callbacks = [watcher := EarlyStopping("score", **settings), saver or Checkpoint()]
    logging = {"logger": CSVLogger(".", "", "logs"), "log_every_n_steps": 2, "enable_checkpointing": True}
    fitter = trainer(REPLAYED, 1, callbacks=callbacks, **{"max_epochs": 6} | logging | options)
    fitter.fit(module, loader(16, shuffle=True), loader(4), ckpt_path=source)
    return module.state_dict(), fitter.global_step, rows("logs/metrics.csv"), watcher.wait_count


def resumes(_, options, first, step, later):
    def check(expected, *arguments, **more):
        shutil.copy("first.csv", "logs/metrics.csv")
        actual = fit(*arguments, **more)
        assert actual[1:] == expected[1:], arguments
        assert_close(actual[0], expected[0], 0)

    stopped = fit(options, first, saver=(saver := Saving()), scales=True)
    assert stopped[1] == step
    shutil.copy("logs/metrics.csv", "first.csv")
    for file in saver.files[-4:]:
        check(stopped, options | {"max_epochs": 7}, first, file, scales=True)

    longer = fit(options, later)
    assert longer[1] > step
    fit(options, first, saver=Saving())
    shutil.copy("logs/metrics.csv", "first.csv")
    for file in saver.files[-4:]:
        check(longer, options, later, file)


@pytest.mark.parametrize("name", CASES)
def test_more_epochs_do_not_lift_a_stop_and_milder_settings_do(name):
    run_ranks(resumes, 1, *CASES[name])


def from_another_strategy(_):
    _, step, *_ = fit({}, {"patience": 1}, saver=(saver := Saving()))
    (checkpoint := torch.load(saver.files[-2])).pop("ddpx")
    torch.save(checkpoint, "plain.ckpt")
    assert fit({}, {"patience": 1}, "plain.ckpt")[1] == step < fit({}, {"patience": 2}, "plain.ckpt")[1]


def test_a_checkpoint_with_no_record_of_the_stop_goes_by_the_patience():
    run_ranks(from_another_strategy, 1)


def repeated_command(_):
    watcher = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss,min_delta:9,patience:2}"
    job = [*EAGER, "resume=auto", "scheduler=constant", f"+callbacks.stop={watcher}"]

    def outcome(name, *more):
        run = train(name, *job, "trainer.val_check_interval=2", *more)
        untimed = [row | {"run/samples_per_second": 0} for row in rows(run / "metrics.csv")]
        return [summary(run)[key] for key in ("steps", "metrics", "best")], untimed

    stopped = outcome("run")
    assert stopped[0][0] == 6 and outcome("run") == stopped
    assert outcome("run", "callbacks.stop.patience=4") == outcome("whole", "callbacks.stop.patience=4")
    assert not list(Path("run").rglob("*.kept-*"))


def test_a_command_that_stopped_early_changes_nothing_when_it_is_run_again():
    run_ranks(repeated_command, 1, join=False)
