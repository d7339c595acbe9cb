"""A run goes on after a preemption, a lost rank or a new start, and ends where an unbroken one does."""

import concurrent.futures
import socket
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from ddpx.cli.callbacks.metrics_file import MetricsFile
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.cli.job import training
from tests.cli.commands import TRAIN, rows, run, summary
from tests.harness import environments, run_ranks

# The first fault resumes from the middle of the second epoch, and the other from its end.
FAULTS = """
import os, signal, psutil
from lightning import Callback

class Faults(Callback):
    def on_train_batch_start(self, trainer, *args):
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        if attempt is None and trainer.global_step == 26 and trainer.is_global_zero:
            psutil.Process().parent().terminate()
            os.killpg(0, signal.SIGTERM)  # As systemd does: both ranks too, and their loaders' workers.
        if attempt == "0" and trainer.global_step == 42 and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
"""

# Three epochs of 20 steps, with shuffling, dropout, a schedule, and augmentation in loader workers.
JOB = """recipe=resnet_tpu model=convnet model.width=4 trainer.precision=32-true data.root=images
data.image_size=8 data.batch_size=2 data.num_workers=1 trainer.max_epochs=3 strategy.backend=eager""".split()  # noqa: SIM905


def unbroken(_, like, folder):
    """In the test's own ranks, which start faster than a command's."""
    changes = {"callbacks": {}, "checkpoint_every_n_steps": None, "resume": None}
    training.train(RunFolder(like).read_config().model_copy(update=changes), RunFolder(folder))


@pytest.mark.eager
def test_preemption_and_a_killed_rank_change_nothing(tmp_path):
    random = np.random.default_rng(0)
    for index in range(89):
        file = tmp_path / f"images/train/{index % 3}/{index}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).save(file)
    (tmp_path / "faults.py").write_text(FAULTS)
    faulty = [*JOB, "+callbacks.faults._target_=faults.Faults", "checkpoint_every_n_steps=5", "resume=auto"]
    whole, broken = tmp_path / "whole", tmp_path / "outputs/torchrun-night"

    printed = run(*TRAIN, *faulty, "hydra.run.dir=outputs/torchrun-night", cwd=tmp_path, status=143)
    assert "rehearsal" in printed and "Stopped by SIGTERM" in printed
    assert 26 <= torch.load(broken / "checkpoints/last.ckpt", weights_only=True)["global_step"] < 40

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--rdzv-id=night", "--master-addr=127.0.0.1", f"--master-port={port}"]
    printed = run(*torchrun, "-m", "ddpx.train", *faulty, cwd=tmp_path)
    assert printed.count("Resuming from") == 2
    assert list(broken.parent.iterdir()) == [broken]

    whole.mkdir()
    run_ranks(unbroken, 2, broken, whole, join=False)
    expected, actual = (torch.load(f / "checkpoints/last.ckpt", weights_only=True) for f in (whole, broken))
    assert actual["global_step"] == expected["global_step"] == 60
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"], rtol=0, atol=0)
    assert summary(broken)["metrics"] == summary(whole)["metrics"]
    untimed = [
        [row | {"run/samples_per_second": 0} for row in rows(f / "metrics.csv")] for f in (whole, broken)
    ]
    assert untimed[0] == untimed[1]


MODULE = """
import lightning as L, torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, x):
        self.log("train/loss", loss := self.net(x).square().mean(), on_epoch=True)
        return loss
    def validation_step(self, x):
        self.log("val/loss", self.net(x).square().mean(), on_step=True)
    def test_step(self, x):
        self.log("test/loss", self.net(x).square().mean(), on_step=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True)
    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.eye(4), 2)
    test_dataloader = val_dataloader
"""


@pytest.mark.slow
@pytest.mark.eager
def test_a_run_that_is_extended_and_then_repeated_has_the_unbroken_runs_rows(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "mine.yaml").write_text("task: {_target_: mine.Model}\ntrainer: {log_every_n_steps: 1}\n")

    def train(folder, steps):
        job = ["recipe=mine.yaml", "strategy.backend=eager", "trainer.devices=1", "resume=auto"]
        run(*TRAIN, *job, f"run_dir={folder}", f"trainer.max_steps={steps}", cwd=tmp_path)
        untimed = [row | {"run/samples_per_second": 0} for row in rows(tmp_path / folder / "metrics.csv")]
        return untimed, summary(tmp_path / folder)["metrics"]

    expected = train("whole", 12)
    train("broken", 6)
    assert train("broken", 12) == expected
    assert train("broken", 12) == expected
    assert not list(tmp_path.glob("broken/*.kept-*"))


@pytest.mark.eager
def test_rows_are_dropped_by_their_place_and_kept_aside_unless_the_run_goes_on(tmp_path):
    def logged(prepare):
        prepare(file := MetricsFile(tmp_path))
        file.log_metrics({"val": 9}, 0)
        return [int(row["step"]) for row in rows(tmp_path / "metrics.csv")]

    first = MetricsFile(tmp_path)
    for step, metrics in enumerate([{"epoch": 0}, {"val": 1}, {"epoch": 0}, {"epoch": 1}, {"epoch": 1}]):
        first.log_metrics(metrics, step if "epoch" in metrics else 7)
    assert logged(lambda file: file.resume_after(4, is_latest_checkpoint=True)) == [0, 7, 2, 3, 0]
    assert not list(tmp_path.glob("*.kept-*"))
    for number, (prepare, steps) in enumerate(
        [(lambda file: file.resume_after(2, is_latest_checkpoint=False), [0, 7, 0]), (id, [0])], 1
    ):
        before = (tmp_path / "metrics.csv").read_bytes()
        assert logged(prepare) == steps
        assert (tmp_path / f"metrics.csv.kept-{number}").read_bytes() == before


@pytest.mark.eager
def test_hosts_started_by_hand_resume_with_no_shared_disk(tmp_path):
    def start(rank, environment, steps):
        (disk := tmp_path / str(rank)).mkdir(exist_ok=True)
        job = [
            f"trainer.max_steps={steps}",
            "trainer.limit_val_batches=0",
            "hydra.run.dir=run",
            "strategy.backend=eager",
        ]
        given = {name: value for name, value in environment.items() if not name.startswith("LOCAL_")}
        if steps == 3:  # It stands for `resume=auto`.
            given["SLURM_RESTART_COUNT"] = "1"
        return run(*TRAIN, *job, cwd=disk, env=given)

    with concurrent.futures.ThreadPoolExecutor(2) as hosts:
        for steps in (2, 3):
            printed, _ = hosts.map(start, range(2), environments(2), [steps] * 2)
    result = summary(tmp_path / "0/run")
    assert "Resuming from" in printed and not list(tmp_path.glob("1/**/*.ckpt"))
    assert (result["world_size"], result["steps"], result["report"]["backend"]) == (2, 3, "eager")
