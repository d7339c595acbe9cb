"""Of the files in a run's folder, only a torn one is passed over, and no file runs code."""

import argparse
import collections
import errno
import functools
import io
import os
import zipfile
from pathlib import Path

import pytest
import torch
from fsspec.implementations.local import LocalFileOpener

from ddpx import DDPXError
from ddpx.checkpoint.finding import newest_whole
from ddpx.checkpoint.reading import read, require_state_dict


def content(step=1, **more):
    saved = {"state_dict": {"w": torch.full((4096,), 1.5)}, "optimizer_states": [], "global_step": step}
    torch.save(saved | more, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "old.ckpt").write_bytes(content())
    return tmp_path


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_the_furthest_whole_checkpoint_is_found_past_torn_ones(folder):
    whole = content(9)
    torn = [b"", whole[:3], whole[:40], whole[:9000], whole[:-1], flipped(whole, 100), flipped(whole, 9000)]
    for number, data in enumerate(torn):
        (folder / f"{number}.ckpt").write_bytes(data)
    (folder / "further.ckpt").write_bytes(content(2))
    torch.save({"state_dict": {}, "global_step": 7}, folder / "weights.ckpt")
    assert newest_whole(folder) == str(folder / "further.ckpt")
    assert newest_whole(folder / "absent") is None


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(content(ddpx={"format_version": 3})), "format 3"),
        (lambda path: path.write_bytes(content(extra=[{"deep": Trap()}])), "weights_only.*under 'extra'"),
        (lambda path: path.write_text("Quota exceeded"), "no checkpoint at all"),
        (lambda path: torch.save({"w": torch.ones(1)}, path), "no state_dict"),
        (lambda path: torch.save({"state_dict": {}}, path), "no optimizer state"),
        (lambda path: path.symlink_to("/unmounted/last.ckpt"), "no such file"),
        (Path.mkdir, "is a folder, and no sharded checkpoint"),
    ],
)
def test_any_other_file_stops_the_search(folder, monkeypatch, write, message):
    monkeypatch.chdir(folder)
    write(folder / "last.ckpt")
    with pytest.raises(DDPXError, match=f"last.ckpt.*{message}"):
        newest_whole(folder)
    assert not Path("sprung").exists()


def count_reads(monkeypatch, failing_call=None):
    sizes = []

    def reading(self, *size):
        if len(sizes) == failing_call:
            sizes.append(0)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        sizes.append(len(data := self.f.read(*size)))
        return data

    monkeypatch.setattr(LocalFileOpener, "read", reading)
    monkeypatch.setattr(LocalFileOpener, "__enter__", lambda self: self)
    return sizes


def test_a_failure_of_any_one_read_is_never_taken_for_a_torn_file(folder, monkeypatch):
    sizes = count_reads(monkeypatch)
    assert newest_whole(folder) and len(sizes) > 10
    for call in range(len(sizes)):
        count_reads(monkeypatch, failing_call=call)
        with pytest.raises(DDPXError, match="Cannot load"):
            newest_whole(folder)


def test_a_large_file_that_is_no_checkpoint_is_barely_read(tmp_path, monkeypatch):
    with open(tmp_path / "zeros.ckpt", "wb") as file:
        file.truncate(20 * 2**30)
    with zipfile.ZipFile(tmp_path / "archive.ckpt", "w") as archive:
        archive.writestr("images.bin", bytes(2**24))
    torch.save({"w": torch.zeros(2**22)}, tmp_path / "tensors.ckpt")
    sizes = count_reads(monkeypatch)
    for path in tmp_path.iterdir():
        with pytest.raises(DDPXError, match=r"no checkpoint at all|not a Lightning checkpoint"):
            require_state_dict(path)
    assert 0 < sum(sizes) < 2**16


def test_hyperparameters_that_are_not_plain_are_left_out_and_never_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    odd = {
        "path": Path("data"),
        "optimizer": functools.partial(torch.optim.SGD, lr=0.1),
        "model": torch.nn.Sequential(torch.nn.Linear(1, 1)),
        "nested": [argparse.Namespace(a=1)],
        "table": collections.defaultdict(list, a=[1]),
        "queue": collections.deque([1, 2]),
        "trap": Trap(),
    }
    records = dict.fromkeys(("hyper_parameters", "datamodule_hyper_parameters"), odd | {"lr": 0.5})
    (folder / "last.ckpt").write_bytes(content(2, **records))
    loaded = read(newest_whole(folder))
    assert loaded["hyper_parameters"] == loaded["datamodule_hyper_parameters"] == {"lr": 0.5}
    assert (loaded["global_step"], loaded["state_dict"]["w"].mean()) == (2, 1.5)
    assert not Path("sprung").exists()
    with pytest.raises(Exception, match="Weights only load failed"):  # torch is as strict as before.
        torch.load(folder / "last.ckpt", weights_only=True)
