"""Checkpoints move between strategies and world sizes, resume exactly, and survive failed writes."""

import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ddpx
from ddpx.checkpoint import reading, writing
from ddpx.lightning import checkpoints
from tests.harness import assert_close, run_processes, run_ranks
from tests.lightning.modules import (
    REPLAYED,
    TRACED,
    ZERO,
    ZERO_REPLAYED,
    Classifier,
    Dropping,
    PerBatch,
    Tied,
    dataset,
    loader,
    trainer,
)

FORMAT_1 = Path(__file__).with_name("format_1.ckpt")


def global_batches(rank, world_size, folder, runs):
    """Each run trains up to a step, one epoch of which is 4 global batches of 6, whatever the world size."""
    inputs, labels = dataset(24).tensors
    batches = [
        (x[rank::world_size], y[rank::world_size])
        for x, y in zip(inputs.split(6), labels.split(6), strict=True)
    ]
    weights = []
    for strategy, source, epochs, target in runs:
        module, fitter = Tied("AdamW", lr=0.02), trainer(strategy, world_size, max_epochs=epochs)
        fitter.fit(module, Listed(batches), ckpt_path=source and folder / source)
        if target:
            fitter.save_checkpoint(folder / target)
        weights.append(module.state_dict())
    return weights


class Listed:
    """Batches that Lightning does not divide among ranks."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def train_on(world_size, folder, *runs):
    return run_ranks(global_batches, world_size, world_size, folder, runs, join=False)[0]


def test_one_layout_across_back_ends_world_sizes_zero_and_lightnings_ddp(tmp_path):
    eager, eager_zero = {"backend": "eager"}, {"backend": "eager", "zero": True}
    firsts = {"ddp.ckpt": "ddp", "zero.ckpt": ZERO, "eager.ckpt": eager, "eager_zero.ckpt": eager_zero}
    expected, *_ = train_on(
        2, tmp_path, ("ddp", None, 3, None), *((strategy, None, 1, name) for name, strategy in firsts.items())
    )
    on_one = train_on(
        1, tmp_path, ("ddp", "zero.ckpt", 3, None), (TRACED, "zero.ckpt", 3, None), (ZERO, FORMAT_1, 3, None)
    )
    on_three = train_on(
        3,
        tmp_path,
        (ZERO_REPLAYED, "zero.ckpt", 3, None),
        (ZERO_REPLAYED, "ddp.ckpt", 3, None),
        (ZERO_REPLAYED, "eager.ckpt", 3, None),
        (TRACED, "eager_zero.ckpt", 3, None),
        (eager, "zero.ckpt", 3, None),
        (eager_zero, "zero.ckpt", 3, None),
        (eager, FORMAT_1, 3, None),
    )
    for weights in on_one + on_three:
        assert_close(weights, expected)
    ours, theirs = (torch.load(tmp_path / name, weights_only=True) for name in ("zero.ckpt", "ddp.ckpt"))
    assert ours.pop("ddpx")["format_version"] == 1 and ours.keys() == theirs.keys()
    assert_close(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"])
    assert ours["state_dict"]["net.0.weight"] is ours["state_dict"]["net.2.weight"]
    without_xla = "import sys; sys.modules.update(torch_xla=None, ddpx=None); import torch; "
    load = "assert torch.load(sys.argv[1], weights_only=True)['global_step'] == 4"
    subprocess.run(
        [sys.executable, "-c", without_xla + load, tmp_path / "zero.ckpt"], check=True, timeout=120
    )


class Augmented(Dataset):
    """Noise from every generator that a loader's worker has, or from the sample's index."""

    def __init__(self, is_random):
        self.samples, self.is_random = dataset(160), is_random

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, label = self.samples[index]
        noise = torch.randn(8) + random.random() + np.random.rand() if self.is_random else index / 160
        return inputs + 0.1 * noise, label


class Preempting(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1 and trainer.global_step == 26:
            os.kill(os.getpid(), signal.SIGTERM)


def resumes_exactly(rank, names):
    class Scheduled(Dropping):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(
                optimizer, 0.05, self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def fit(make_loader, *callbacks, source=None):
        L.seed_everything(0, workers=True, verbose=False)
        module, counter = Scheduled(), PerBatch()
        options = {"max_epochs": 3, "enable_checkpointing": True, "callbacks": [counter, *callbacks]}
        fitter = trainer(ZERO_REPLAYED | {"async_save": True}, **options)
        try:
            fitter.fit(module, make_loader(), ckpt_path=source)
        except SIGTERMException:
            return fitter.global_step
        assert fitter.global_step == 60 and counter.compiles[-1] <= 1
        return module.state_dict()

    for name, make_loader in {
        "workers": lambda: DataLoader(Augmented(True), 4, shuffle=True, num_workers=1),
        "wrapped": lambda: StatefulDataLoader(Augmented(True), 4, shuffle=True, num_workers=1),
        "stateful": lambda: StatefulDataLoader(
            Augmented(False), 4, sampler=DistributedSampler(range(160), 2, rank), num_workers=1
        ),
    }.items():
        if name not in names:
            continue
        savers = [
            ModelCheckpoint(name, "{step}", every_n_train_steps=7, save_top_k=-1),
            ModelCheckpoint(name, "{epoch}", save_top_k=-1),
        ]
        expected = fit(make_loader, *savers)
        stopped_at = fit(make_loader, Preempting(), ModelCheckpoint(name, save_top_k=0))
        assert 27 <= stopped_at <= 29
        for source in ("step=7.ckpt", "epoch=0.ckpt", "last.ckpt"):
            print(name, source, flush=True)
            assert_close(fit(make_loader, source=f"{name}/{source}"), expected, 0)
    return stopped_at


@pytest.mark.contract
def test_resuming_mid_epoch_at_its_end_or_after_sigterm_is_exact():
    first, second = run_ranks(resumes_exactly, 2, ["workers"], deadline=400)
    assert first == second


@pytest.mark.slow
@pytest.mark.eager
def test_stateful_loaders_with_workers_resume_exactly_on_two_ranks():
    first, second = run_ranks(resumes_exactly, 2, ["wrapped", "stateful"], deadline=400)
    assert first == second


def bad_files(rank, folder):
    fitter = trainer(REPLAYED)
    fitter.fit(Classifier(), loader(8))
    fitter.save_checkpoint(good := folder / "good.ckpt")
    fitter.save_checkpoint("memory://runs/good.ckpt")
    if rank == 0:
        content = good.read_bytes()
        (folder / "cut.ckpt").write_bytes(content[: len(content) // 2])
        (folder / "flipped.ckpt").write_bytes(content[:900] + bytes([content[900] ^ 1]) + content[901:])
        torch.save(torch.load(good) | {"ddpx": {"format_version": 3}}, folder / "newer.ckpt")
        torch.save(torch.load(good) | {"extra": Path("x")}, folder / "unsafe.ckpt")
        torch.save(Classifier().state_dict(), folder / "bare.ckpt")
    fitter.strategy.barrier()
    (resumed := trainer(REPLAYED, max_epochs=2)).fit(
        Classifier(), loader(8), ckpt_path="memory://runs/good.ckpt"
    )
    assert resumed.global_step == 2
    for module, name, cause in [
        (Classifier(), "cut", "truncated"),
        (Classifier(), "flipped", "damaged"),
        (Classifier(), "newer", "format 3"),
        (Classifier(), "unsafe", "weights_only"),
        (Classifier(), "bare", "no state_dict"),
        (Classifier(), "absent", "no such file"),
        (Tied(), "good", "another model"),
        (Classifier("Adam", lr=1), "good", "other optimizers"),
    ]:
        with pytest.raises(ddpx.DDPXError, match=f"{name}.ckpt.*{cause}"):
            trainer(REPLAYED, 1).fit(module, loader(8), ckpt_path=folder / f"{name}.ckpt")


@pytest.mark.eager
def test_urls_work_and_bad_files_are_named_with_their_cause(tmp_path):
    run_ranks(bad_files, 2, tmp_path)


class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def fail_to_write(_, path, fault, in_background):
    io = checkpoints.AtomicCheckpointIO(in_background)
    io.start()
    if fault == "killed":
        io.save_checkpoint({"step": Fatal()}, path)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # To a writer, the same as a full disk.
    with pytest.raises(ddpx.DDPXError, match=r"Could not write .*last\.ckpt.*File too large"):
        io.save_checkpoint({"step": torch.zeros(100_000)}, path)
        io.remove_checkpoint(path)
        io.teardown()


@pytest.mark.parametrize(("fault", "in_background"), [("killed", False), ("full", False), ("full", True)])
@pytest.mark.eager
def test_a_failed_write_leaves_the_previous_checkpoint_whole(tmp_path, fault, in_background):
    writing.write({"step": 1}, path := tmp_path / "last.ckpt")
    (outcome,) = run_processes(fail_to_write, [{}], path, fault, in_background)
    assert outcome.exit_code == (-signal.SIGKILL if fault == "killed" else 0), outcome.output
    assert reading.read(path) == {"step": 1}
    assert fault == "killed" or os.listdir(tmp_path) == ["last.ckpt"]
