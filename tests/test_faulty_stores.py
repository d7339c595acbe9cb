"""Stores that are silent, slow, failing or changing, and how much is fetched from them."""

# ruff: noqa: F811
import asyncio
import os
import socket
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from ddpx import DDPXError, storage
from ddpx.checkpoint import finding, folder_reading, folder_writing, reading, weights, writing
from ddpx.data.sources import files_at
from ddpx.storage import calls
from tests.stores import options, web  # noqa: F401

pytestmark = [pytest.mark.eager, pytest.mark.timeout(120)]
MIB = 2**20


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(calls, "_PAUSES", (0, 0))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("DDPX_SECRETS", "[]")


@pytest.mark.parametrize("protocol", ["s3", "http", "ftp"])
def test_no_operation_waits_long_for_a_store_that_never_answers(protocol, tmp_path, monkeypatch):
    if protocol == "s3":
        pytest.importorskip("s3fs")
    with open(large := tmp_path / "large", "wb") as file:
        file.truncate(64 * 2**30)
    operations = {
        "upload": lambda place: place.upload(large),
        "write": lambda place: storage.write(place, b"x"),
        "read": lambda place: place.read_bytes(),
        "list": storage.children,
        "pattern": lambda place: (place / "*.jsonl").matches(),
        "remove": storage.remove_tree,
    }
    with socket.create_server(("127.0.0.1", 0), backlog=500) as server:
        host = f"127.0.0.1:{server.getsockname()[1]}"
        given = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://{host}"}
        if protocol == "ftp":  # Its client connects as it is made.
            monkeypatch.setenv("DDPX_STORAGE_TIMEOUT", "0.3")
            with pytest.raises(DDPXError, match=r"Cannot open .* did not answer"):
                storage.at(f"ftp://{host}/file")
            return
        place = storage.at(*(("s3://bucket/file", given) if protocol == "s3" else (f"http://{host}/file",)))
        monkeypatch.setenv("DDPX_STORAGE_TIMEOUT", "0.3")
        for name, operation in operations.items():
            with pytest.raises(OSError, match=r"did not answer \(DDPX_STORAGE_TIMEOUT is 0.3 s"):
                operation(place)
                pytest.fail(name)


class Slow(AsyncFileSystem):
    """Answers questions at once, and takes its time over an upload."""

    protocol, cachable = "slow", False

    def __init__(self, steps, reports):
        super().__init__()
        self.steps, self.reports, self.endings = steps, reports, []

    async def _info(self, path):
        raise FileNotFoundError(path)

    async def _put_file(self, source, path, callback):
        try:
            for _ in range(self.steps):
                await asyncio.sleep(0.02)
                if self.reports:
                    callback.relative_update(1)
        except asyncio.CancelledError:
            self.endings.append("cancelled")
            raise
        self.endings.append("landed")


@pytest.mark.parametrize(("size", "reports"), [(1, True), (2**30, False)])
def test_a_healthy_transfer_may_take_many_timeouts(tmp_path, monkeypatch, size, reports):
    monkeypatch.setenv("DDPX_STORAGE_TIMEOUT", "0.5")
    with open(tmp_path / "file", "wb") as file:
        file.truncate(size)
    storage.Remote(store := Slow(100, reports), "file", "slow://file").upload(tmp_path / "file")
    assert store.endings == ["landed"]


def test_a_write_that_was_given_up_does_not_land_later(monkeypatch):
    monkeypatch.setenv("DDPX_STORAGE_TIMEOUT", "0.2")
    with pytest.raises(OSError, match="did not answer"):
        storage.write(storage.Remote(store := Slow(10**6, False), "file", "slow://file"), b"x")
    while len(store.endings) < 2:
        time.sleep(0.01)
    assert store.endings == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("status", "error", "tries"),
    [(503, OSError, 3), (429, OSError, 3), (403, PermissionError, 1), (404, FileNotFoundError, 1)],
)
def test_a_web_servers_status_is_named_and_retried_only_if_it_may_pass(web, status, error, tries):
    web.fault = lambda request: status
    with pytest.raises(OSError, match=str(status)) as raised:
        storage.at(f"http://{web.host}/file").read_bytes()
    assert (type(raised.value), web.requests.count(("GET", "/file"))) == (error, tries)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_large_file_is_read_whether_or_not_the_server_heeds_ranges(web, has_ranges):
    web.has_ranges, web.files["/file"] = has_ranges, (data := os.urandom(40 * MIB))
    web.fault = lambda request: 503 if len(web.requests) == 3 else None
    with storage.at(f"http://{web.host}/file").open() as file:
        assert file.read() == data
        file.seek(9 * MIB)
        assert file.read(5) == data[9 * MIB :][:5]
    assert len(web.requests) < 25


def test_a_signed_url_is_data_of_its_own_kind(web):
    web.files["/rows.jsonl?signature=abc"] = b'{"text": "a"}\n'
    (source,) = files_at(f"http://{web.host}/rows.jsonl?signature=abc", by_split=True)["train"]
    (row,) = source.read(["text"])
    assert row.fields == {"text": "a"} and "abc" not in f"{source.name}{row}"


def test_a_pattern_at_a_url_finds_its_files(options, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    for name in ("a/1.jsonl", "b/2.jsonl", "b/.3.jsonl", "b/4.csv"):
        storage.write(storage.at(f"s3://bucket/pattern/{name}"), b"{}")
    found = files_at("s3://bucket/pattern/*/*.jsonl", by_split=True)["train"]
    assert [each[:2] for each in found] == [(f"s3://bucket/pattern/{n}.jsonl", 2) for n in ("a/1", "b/2")]


def test_gcsfs_words_for_a_refusal_are_not_retried(monkeypatch):
    tries = []

    def refuse(*_, **__):
        tries.append(1)
        raise OSError("Forbidden: b/bucket/o")

    monkeypatch.setattr(MemoryFileSystem, "info", refuse)
    with pytest.raises(PermissionError):
        storage.at("memory://bucket/file").exists()
    assert len(tries) == 1


class Plain(LocalFileSystem):
    """As SFTP's: it has real folders and a rename, and shows a file as it grows."""

    protocol, is_failing = "plain", False

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("plain://")

    def put_file(self, source, path, callback):
        Path(path).write_bytes(Path(source).read_bytes()[: 1 if self.is_failing else None])
        if self.is_failing:
            raise ConnectionResetError


def test_a_plain_file_system_shows_no_half_file_and_keeps_no_empty_folder(tmp_path, monkeypatch):
    fsspec.register_implementation("plain", Plain, clobber=True)
    storage.write(file := storage.at(f"plain://{tmp_path}/a/b/file"), b"first")
    storage.write(file, b"second")
    monkeypatch.setattr(Plain, "is_failing", True)
    with pytest.raises(OSError):
        storage.write(file, b"third")
    assert [each.read_bytes() for each in (tmp_path / "a/b").iterdir()] == [b"second"]
    storage.remove_tree(file.parent.parent)
    assert not list(tmp_path.iterdir())


def save(place, step, is_sharded):
    """Eight weights of 1 MiB, with twice that of optimizer state."""
    make = lambda: torch.full((MIB // 4,), float(step))  # noqa: E731
    checkpoint = {
        "state_dict": {f"w{index}": make() for index in range(8)},
        "optimizer_states": [{"state": {index: {"m": make(), "v": make()} for index in range(8)}}],
        "global_step": step,
    }
    if is_sharded:
        return folder_writing.begin(checkpoint, {}, [list(checkpoint["state_dict"])], place, None)()
    return writing.write(checkpoint, place)


def on_each_read(monkeypatch, action):
    """`action` gets the length of each range that is fetched, from a URL or from a sharded checkpoint."""
    fetch, read = storage.Remote.read_range, storage.read_range

    def from_url(file, start, end):
        action(end - start)
        return fetch(file, start, end)

    def from_either(file, start, end):
        if isinstance(file, Path):
            action(end - start)
        return read(file, start, end)

    monkeypatch.setattr(storage.Remote, "read_range", from_url)
    monkeypatch.setattr(storage, "read_range", from_either)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_choosing_reads_no_tensor_and_loading_reads_each_once(monkeypatch, is_sharded):
    save(place := storage.at(f"memory://once-{is_sharded}/last.ckpt"), 1, is_sharded)
    fetched = []
    on_each_read(monkeypatch, fetched.append)
    assert finding.candidates(place.parent) == [place] and sum(fetched) < MIB
    fetched.clear()
    assert (folder_reading if is_sharded else reading).read(place)["state_dict"]["w7"].mean() == 1
    assert 24 <= sum(fetched) / MIB < 25
    if is_sharded:
        fetched.clear()
        with weights.opened(place) as stored:
            assert all(each.read().mean() == 1 for each in stored.values())
        assert 8 <= sum(fetched) / MIB < 8.1


@pytest.mark.parametrize("kind", ["file at a URL", "folder at a URL", "folder on a disk"])
def test_a_checkpoint_that_is_replaced_while_it_is_read_is_read_again(options, tmp_path, monkeypatch, kind):
    place = storage.at(f"s3://bucket/{kind}/last.ckpt", options) if "URL" in kind else tmp_path / "last.ckpt"
    save(place, 1, is_sharded := "folder" in kind)
    large, turn = [], threading.Lock()

    def replace_once(length):
        with turn:
            large.extend([length] * (length >= MIB))
            if len(large) == 2 and length >= MIB:
                save(place, 2, is_sharded)

    on_each_read(monkeypatch, replace_once)
    loaded = (folder_reading if is_sharded else reading).read(place)
    assert {each.mean().item() for each in loaded["state_dict"].values()} == {loaded["global_step"]} == {2}


def test_a_flipped_bit_in_any_part_is_found_as_it_is_read_or_changes_nothing(tmp_path):
    checkpoint = {"state_dict": {"w": (values := torch.arange(64.0))}}
    folder_writing.begin(checkpoint, {}, [], place := tmp_path / "a.ckpt", None)()
    whole, torn = (file := place / "__0_0.distcp").read_bytes(), 0
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        try:
            assert torch.equal(folder_reading.read(place)["state_dict"]["w"], values)
        except reading.TornError:
            torn += 1
    assert torn >= values.nbytes
