"""Signals that reach every process of a rank, its loaders' workers too, as torchrun's and SLURM's do."""

import contextlib
import multiprocessing
import os
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from ddpx.lightning import preemption
from tests.harness import assert_close, environments, is_xla, run_processes, run_ranks, show
from tests.lightning.modules import REPLAYED, Dropping, Evaluated, dataset, loader, trainer


class Scheduled(Dropping):
    def __init__(self):
        super().__init__()
        self.validated = 0

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_validation_batch_end(self, *_):
        self.validated += 1

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        # No loss improves by that much, so the rate halves after each epoch but the first.
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


class Signalling(L.Callback):
    """Has another process signal this rank's whole group, in the second epoch."""

    def __init__(self, stage, number=signal.SIGTERM, ranks=(0, 1)):
        self.stage, self.number, self.ranks = stage, number, ranks

    def send(self, stage, trainer, batch_idx):
        if (stage, trainer.current_epoch, batch_idx) == (
            self.stage,
            1,
            2,
        ) and trainer.global_rank in self.ranks:
            os.system(f"kill -{int(self.number)} -{os.getpgrp()}")
            time.sleep(0.5)  # Long enough for a worker to die of it.

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.send("training", trainer, batch_idx)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.send("validation", trainer, batch_idx)


def fit(*callbacks, source=None, **options):
    L.seed_everything(0, workers=True, verbose=False)
    callbacks = [EarlyStopping("loss_epoch", patience=9, check_on_train_epoch_end=True), *callbacks]
    module, fitter = Scheduled(), trainer(REPLAYED, max_epochs=3, callbacks=callbacks, **options)
    loaders = [DataLoader(dataset(size), 4, shuffle=size == 96, num_workers=1) for size in (96, 100)]
    try:
        fitter.fit(module, *loaders, ckpt_path=source)
    except SIGTERMException as stop:
        assert stop.code == 143
        return fitter.global_step, module.validated
    return module.state_dict(), fitter.callback_metrics["val_loss"]


def stops_and_resumes(_):
    os.setpgrp()
    stock_start, expected = multiprocessing.Process.start, fit()
    for stage, patience, steps, validated in (
        ("training", 60, range(15, 18), [13]),
        ("validation", 60, [24], [26]),
        ("validation", 0, [24], range(15, 19)),
    )[2 if is_xla() else 0 :]:
        preemption.SECONDS_TO_FINISH_VALIDATING = patience
        step, batches = fit(Signalling(stage))
        assert step in steps and batches in validated, (stage, step, batches)
        saver = ModelCheckpoint(stage + str(patience), "{epoch}", save_top_k=-1)
        assert_close(fit(saver, source="last.ckpt", enable_checkpointing=True), expected, 0)
    loop = torch.load("validation0/epoch=1.ckpt", weights_only=True)["loops"]["fit_loop"]
    assert len(set(loop["epoch_loop.val_loop.batch_progress"]["total"].values())) == 1  # For `ddp` to resume.
    assert multiprocessing.Process.start is stock_start


@pytest.mark.contract
def test_a_signal_to_the_group_saves_in_training_and_in_validation():
    run_ranks(stops_and_resumes, 2, deadline=300)


def requeued(_):
    os.setpgrp()
    if os.environ["SLURM_PROCID"] == "0":
        Path("scontrol").write_text('#!/bin/sh\necho "$@" $(ls *.ckpt) >> requests\n')
        Path("scontrol").chmod(0o755)
    os.environ["PATH"] = f"{os.getcwd()}:{os.environ['PATH']}"
    step, _ = fit(Signalling("training", signal.SIGUSR1, ranks=[1]), plugins=[SLURMEnvironment()])
    assert Path("requests").read_text() == "requeue 77 hpc_ckpt_1.ckpt last.ckpt\n"
    assert torch.load("hpc_ckpt_1.ckpt", weights_only=True)["global_step"] == step
    resumed = fit(plugins=[SLURMEnvironment()])  # Lightning finds that file by itself.
    assert_close(resumed, fit(plugins=[SLURMEnvironment()], default_root_dir="afresh"), 0)
    return step


@pytest.mark.eager
def test_slurms_requeue_signal_to_one_rank_stops_all_at_one_step():
    job = {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "2", "SLURM_NODEID": "0"}
    job["SLURM_NTASKS_PER_NODE"] = "2"
    tasks = [
        own | job | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), own["RANK"]) for own in environments(2)
    ]
    outcomes = run_processes(requeued, tasks)
    assert outcomes[0].result == outcomes[1].result in range(15, 18), show(outcomes)


class SignallingAt(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def spares_other_runs(_):
    def run(folder, stop_at, source=None, **saving):
        callbacks = [SignallingAt(stop_at), *([ModelCheckpoint(folder, **saving)] if saving else [])]
        options = {"callbacks": callbacks, "enable_checkpointing": bool(saving), "default_root_dir": folder}
        with contextlib.suppress(SIGTERMException):
            trainer(REPLAYED, 1, max_epochs=3, **options).fit(Dropping(), loader(16), ckpt_path=source)
        return {file.stem: torch.load(file)["global_step"] for file in Path(folder).glob("last*")}

    for folder, saving in {
        "no saver": {},
        "saver": {"save_top_k": 1},
        "last": {"save_last": True},
        "link": {"save_last": "link"},
    }.items():
        assert run(folder, 7, **saving) == {"last": 7}, folder
        assert run(folder, 2, **saving) == {"last": 7, "last-v1": 2}, folder
        assert run(folder, 6, f"./{folder}/last-v1.ckpt", **saving) == {"last": 7, "last-v1": 6}, folder
        assert run(folder, 10, f"{folder}/last.ckpt", **saving) == {"last": 10, "last-v1": 6}, folder


@pytest.mark.eager
def test_sigterm_replaces_only_the_runs_own_last_checkpoint():
    run_ranks(spares_other_runs, 1)


def after_a_requeue(_):
    def slurm_trainer(**options):
        return trainer(REPLAYED, 1, plugins=[SLURMEnvironment()], **options)

    (first := slurm_trainer()).fit(Evaluated(), loader(8))
    first.save_checkpoint("hpc_ckpt_1.ckpt")
    (fitter := slurm_trainer(max_epochs=4)).fit(module := Evaluated(), loader(8))
    assert fitter.ckpt_path.endswith("hpc_ckpt_1.ckpt")
    trained = {name: each.clone() for name, each in module.state_dict().items()}
    for evaluate in (fitter.validate, fitter.test, fitter.predict, slurm_trainer().validate):
        evaluate(module, loader(8))
        assert_close(module.state_dict(), trained, 0)
    (another := slurm_trainer(max_epochs=4)).fit(Evaluated(), loader(8))
    assert another.ckpt_path is None
    fitter.validate(module, loader(8), ckpt_path="hpc")
    assert_close(module.state_dict(), torch.load("hpc_ckpt_1.ckpt")["state_dict"], 0)


@pytest.mark.eager
def test_the_checkpoint_of_a_requeue_serves_the_one_fit_that_resumes():
    job = {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "1"}
    job |= dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID"), "0")
    outcomes = run_processes(after_a_requeue, [environments(1)[0] | job])
    assert outcomes[0].exit_code == 0, show(outcomes)


def ends_when_its_parent_says(_, method):
    from ddpx.host.workers import sheltered

    worker = multiprocessing.get_context(method).Process(target=time.sleep, args=(600,), daemon=True)
    with sheltered.applied([signal.SIGTERM]):
        worker.start()
    os.system(f"kill {worker.pid}")
    worker.join(1)
    assert worker.is_alive()
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.eager
def test_a_worker_obeys_its_parent_alone(method):
    run_ranks(ends_when_its_parent_says, 1, method, join=False)
