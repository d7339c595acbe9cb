"""Sharded checkpoints resume exactly, pass between layouts, and name what is wrong with them."""

import json
import pickle
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ddpx
from ddpx.checkpoint import folder_reading
from ddpx.checkpoint.finding import newest_whole
from ddpx.checkpoint.folder_format import checksum
from tests.fsdp.models import Blocks
from tests.harness import FORMAT_1, assert_close, run_ranks
from tests.lightning.modules import loader, trainer

FSDP = {"fsdp": True}


def fit(strategy, ranks, steps, start=None, **options):
    """Every rank has the same batches, so that any number of ranks gives the same weights."""
    L.seed_everything(0, verbose=False)
    fitter = trainer(
        strategy, ranks, max_steps=steps, use_distributed_sampler=False, limit_val_batches=0, **options
    )
    fitter.fit(module := Blocks(), loader(12), ckpt_path=start)
    return module.state_dict(), fitter


def save_and_resume(rank, folder):
    saver = ModelCheckpoint(folder / "run", "{step}", every_n_epochs=1, save_last=True)
    fit(FSDP | {"async_save": True}, 2, 6, callbacks=[saver], enable_checkpointing=True)
    unbroken, fitter = fit(FSDP, 2, 9)
    assert_close(fit(FSDP, 2, 9, folder / "run/last.ckpt")[0], unbroken, 0)
    fitter.save_checkpoint(folder / "after.ckpt")
    return unbroken


def under_other_layouts(rank, folder, expected):
    for strategy in (FSDP, {"zero": True}):
        assert_close(fit(strategy, 3, 9, folder / "run/last.ckpt")[0], expected)
    saver = ModelCheckpoint(folder, "single", every_n_epochs=1)
    fit(FSDP | {"single_file": True}, 3, 6, callbacks=[saver], enable_checkpointing=True)
    assert_close(fit(FSDP, 3, 9, folder / "single.ckpt")[0], expected)
    if rank == 0:
        (folder / "run/step=6.ckpt/__1_0.distcp").unlink()
    with pytest.raises(ddpx.DDPXError, match=r"lacks its file __1_0\.distcp"):
        fit(FSDP, 3, 9, folder / "run/step=6.ckpt")


def test_a_checkpoint_resumes_bit_for_bit_and_loads_under_any_layout(tmp_path, monkeypatch):
    expected = run_ranks(save_and_resume, 2, tmp_path, join=False)[0]
    assert sorted(each.name for each in (tmp_path / "run").iterdir()) == ["last.ckpt", "step=6.ckpt"]
    monkeypatch.setattr("tests.harness.BACKEND", "eager")
    run_ranks(under_other_layouts, 3, tmp_path, expected, join=False)
    assert torch.load(tmp_path / "single.ckpt", weights_only=True)["state_dict"].keys() == expected.keys()
    assert_close(folder_reading.read(tmp_path / "after.ckpt")["state_dict"], expected, 0)
    dcp_to_torch_save(tmp_path / "run/last.ckpt", tmp_path / "by_torch.pt")
    by_torch, ours = torch.load(tmp_path / "by_torch.pt"), folder_reading.read(tmp_path / "run/last.ckpt")
    assert_close(by_torch["state_dict"], dict(ours["state_dict"]), 0)
    assert by_torch["optimizer_states"]["0"]["state"]["net.first.weight"]["exp_avg"].shape == (7, 8)


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(FORMAT_1 / "sharded.ckpt", tmp_path / "last.ckpt"))


def test_the_first_folder_format_still_opens(sample):
    assert newest_whole(sample.parent) == str(sample)
    checkpoint = folder_reading.read(sample)
    assert checkpoint["global_step"] == 2 and checkpoint["state_dict"]["net.2.weight"].shape == (4, 7)
    assert checkpoint["optimizer_states"][0]["state"][0]["momentum_buffer"].any()


@pytest.mark.parametrize(
    ("cut", "message"), [(slice(100), "has 100 bytes of"), (slice(None, None, -1), "has a bad")]
)
def test_a_torn_shard_is_named_and_passed_over(sample, cut, message):
    (shard := sample / "__1_0.distcp").write_bytes(shard.read_bytes()[cut])
    with pytest.raises(ddpx.DDPXError, match=f"__1_0.distcp {message}"):
        folder_reading.read(sample)
    assert newest_whole(sample.parent) is None


def test_an_index_that_names_code_is_refused(sample):
    (sample / ".metadata").write_bytes(pickle.dumps(checksum))
    sums = json.loads((sample / "files.json").read_text()) | {".metadata": checksum(sample / ".metadata")}
    (sample / "files.json").write_text(json.dumps(sums))
    with pytest.raises(ddpx.DDPXError, match="is not plain data: it names ddpx"):
        folder_reading.read(sample)
