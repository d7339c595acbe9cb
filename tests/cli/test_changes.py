"""Resuming from the command line loses no checkpoint, and ignores no override."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from ddpx.cli.config import compose, placement
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.cli.job import training
from tests.cli.commands import TRAIN, run, summary
from tests.harness import run_ranks

MODULE = """
import os, pathlib, signal, time, lightning as L, numpy as np, torch

class Model(L.LightningModule):
    def __init__(self, optimizer, scheduler=None, scale=1.0, root=pathlib.Path("data")):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, x):
        self.log("loss", loss := (self.net(x)[:, 0] - x.sum(1)).square().mean())
        return loss

    def on_train_batch_start(self, batch, index):
        group = self.trainer.optimizers[0].param_groups[0]
        print(self.global_step, round(group["lr"], 9), group["weight_decay"], file=open("rates", "a"))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = {"root": self.hparams.root, "best": np.float32(2), "counts": np.arange(3)}

    def on_load_checkpoint(self, checkpoint):
        assert (checkpoint["mine"]["root"].name, checkpoint["mine"]["counts"].sum()) == ("data", 3)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.net.parameters())
        optimizer.param_groups[0]["lr"] *= self.hparams.scale
        if self.hparams.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.hparams.scheduler(optimizer), "interval": "step"}]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 4), 4)

    def test_step(self, x):
        self.log("bias", self.net.bias.sum())

    test_dataloader = train_dataloader

class Thawing(L.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        module.extra = torch.nn.Linear(1, 1).requires_grad_(False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 0:
            optimizer.add_param_group({"params": list(module.extra.parameters())})

class Signalling(L.Callback):
    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 2 and "SLURM_RESTART_COUNT" not in os.environ:
            os.kill(os.getppid(), signal.SIGUSR1)
            os.killpg(0, signal.SIGUSR1)
            time.sleep(1)
"""
RECIPE = """
defaults: [override /optimizer: adam]
task: {_target_: mine.Model, scale: 1.0}
optimizer.lr: 0.08
trainer: {max_epochs: 1, devices: 1, enable_progress_bar: false}
callbacks: {stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: loss, patience: 50}}
"""
EAGER = "strategy.backend=eager"
HALVING = [
    "+scheduler._target_=torch.optim.lr_scheduler.StepLR",
    "+scheduler.step_size=1",
    "+scheduler.gamma=0.5",
]


def write_job(folder):
    Path(folder, "mine.py").write_text(MODULE)
    Path(folder, "mine.yaml").write_text(RECIPE)


def train(name, *overrides):
    """One job in this process. Returns the step, rate and decay of each batch."""
    (folder := RunFolder(Path(name).absolute())).path.mkdir(exist_ok=True)
    Path("rates").write_text("")
    training.train(placement.place(compose.load(["recipe=mine.yaml", "device=cpu", *overrides])), folder)
    return [tuple(map(float, line.split())) for line in Path("rates").read_text().splitlines()]


def resumes(_, strategy):
    write_job(".")
    sys.path.insert(0, os.getcwd())
    train("plain", strategy)
    train("halving", strategy, *HALVING)

    def go_on(name, *overrides):
        return train(
            "next", strategy, f"resume={name}/checkpoints/last.ckpt", "trainer.max_epochs=2", *overrides
        )

    assert go_on("plain") == [(2, 0.08, 0), (3, 0.08, 0)]
    assert go_on("plain", "optimizer.lr=1e-5", "optimizer.weight_decay=0.5") == [
        (2, 1e-5, 0.5),
        (3, 1e-5, 0.5),
    ]
    assert go_on("plain", "task.scale=0.25") == [(2, 0.02, 0), (3, 0.02, 0)]
    assert go_on("plain", *HALVING) == go_on("halving", *HALVING) == [(2, 0.02, 0), (3, 0.01, 0)]
    assert go_on("halving", *HALVING, "optimizer.lr=0.8") == [(2, 0.2, 0), (3, 0.1, 0)]
    assert go_on("halving", *HALVING[:2], "+scheduler.gamma=0.1") == [(2, 8e-4, 0), (3, 8e-5, 0)]
    assert go_on("halving", "callbacks.stop.patience=7", "seed=3") == [(2, 0.08, 0), (3, 0.08, 0)]
    saved = torch.load("next/checkpoints/last.ckpt", weights_only=False)
    assert [state["patience"] for state in saved["callbacks"].values() if "patience" in state] == [7]
    assert len(list(Path("next/checkpoints").glob("last.ckpt.kept-*"))) == 7
    for override, message in (
        ("+optimizer.amsgrad=true", "optimizer.amsgrad is True"),
        ("optimizer=adamw", "AdamW"),
    ):
        with pytest.raises(training.DDPXError, match=message):
            go_on("plain", override)

    thawing = "+callbacks.thaw._target_=mine.Thawing"
    train("thawed", strategy, thawing)
    assert go_on("thawed", thawing) == [(2, 0.08, 0), (3, 0.08, 0)]
    with pytest.raises(training.DDPXError, match=r"optimizer\.lr=0\.5 .* groups that were added"):
        go_on("thawed", thawing, "optimizer.lr=0.5")

    del saved["ddpx"]["settings"]  # As in a file from a Trainer of the user's own.
    torch.save(saved, "plain/checkpoints/last.ckpt")
    go_on("plain", "optimizer.lr=1e-5")
    sys.stderr.flush()
    return Path("0.output").read_text()


@pytest.mark.parametrize(
    "strategy", ["strategy=ddpx", pytest.param(EAGER, marks=pytest.mark.eager), "strategy=ddp"]
)
def test_each_override_is_honoured_or_named(strategy):
    (printed,) = run_ranks(resumes, 1, strategy, join=False)
    assert "now in force: optimizer.lr=1e-05 (was 0.08), optimizer.weight_decay=0.5 (was 0.0)." in printed
    assert "still hold: seed=3 (was 0)" in printed
    assert "its own values stay in force: optimizer.lr=0.08." in printed


@pytest.mark.eager
def test_a_file_that_cannot_be_read_stops_the_run_and_a_torn_one_is_kept(tmp_path):
    write_job(tmp_path)
    command = [*TRAIN, "recipe=mine.yaml", "hydra.run.dir=run", "resume=auto", "trainer.devices=2", EAGER]
    last = tmp_path / "run/checkpoints/last.ckpt"
    last.parent.mkdir(parents=True)
    torch.save({"state_dict": torch.ones(999)}, last)
    last.write_bytes(torn := last.read_bytes()[:2000])
    printed = run(*command, cwd=tmp_path)
    assert printed.count("Passing over") == 1 and last.with_name("last.ckpt.kept-1").read_bytes() == torn

    last.write_text("not a checkpoint")
    before = {
        path: path.read_bytes()
        for path in (last, tmp_path / "run/config.yaml", tmp_path / "run/summary.json")
    }
    assert "last.ckpt is no checkpoint at all" in run(*command, "seed=1", cwd=tmp_path, status=1)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.eager
def test_a_slurm_job_of_one_task_saves_and_asks_to_be_requeued(tmp_path):
    write_job(tmp_path)
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > request\n')
    (tmp_path / "scontrol").chmod(0o755)
    slurm = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    signalling = ["+callbacks.signal._target_=mine.Signalling", "trainer.max_epochs=9", "hydra.run.dir=run"]
    run(*TRAIN, "recipe=mine.yaml", *signalling, EAGER, cwd=tmp_path, env=slurm, status=138)
    assert (tmp_path / "request").read_text() == "requeue 77\n"
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt", weights_only=False)["global_step"] == 3


def requeued(_):
    write_job(".")
    sys.path.insert(0, os.getcwd())
    train("run", EAGER)
    shutil.copy("run/checkpoints/last.ckpt", "run/hpc_ckpt_1.ckpt")
    os.environ.update(SLURM_NTASKS="1", SLURM_JOB_NAME="train", SLURM_PROCID="0", SLURM_LOCALID="0")
    os.environ.update(SLURM_NODEID="0")
    train("run", EAGER, "resume=auto", "trainer.max_epochs=3")
    final = torch.load("run/checkpoints/last.ckpt", weights_only=False)["state_dict"]["net.bias"]
    assert summary("run")["metrics"]["bias"] == final.item()


@pytest.mark.eager
def test_a_requeued_job_evaluates_its_final_weights():
    run_ranks(requeued, 1, join=False)
