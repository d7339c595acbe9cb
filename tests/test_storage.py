"""Runs, checkpoints and the compile cache at URLs, against a real S3 server on loopback."""

# ruff: noqa: F811
import functools
import os
import signal
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import load

from ddpx import DDPXError, export, storage
from ddpx.backends.xla.runtime.caching import compile_cache
from ddpx.checkpoint import folder_reading, reading, writing
from ddpx.checkpoint.finding import newest_whole
from ddpx.lightning.checkpoints import AtomicCheckpointIO
from ddpx.storage import calls
from tests.cli.commands import TRAIN, rows, run
from tests.harness import assert_close, environments, run_processes, run_ranks, show
from tests.lightning.modules import Classifier, loader, trainer
from tests.stores import options  # noqa: F401

pytestmark = pytest.mark.eager


def content(step, size=1):
    return {"state_dict": {"w": torch.full((size,), step)}, "optimizer_states": [], "global_step": step}


def killed_in_an_upload(_, url, options):
    from s3fs import S3FileSystem

    storage.configure([url], options)
    request = S3FileSystem._call_s3

    async def until_the_second_part(self, method, *args, **kwargs):
        if method == "upload_part" and kwargs["PartNumber"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return await request(self, method, *args, **kwargs)

    S3FileSystem._call_s3 = until_the_second_part
    filesystem = storage.at(url).filesystem
    filesystem.put_file = functools.partial(filesystem.put_file, chunksize=5 * 2**20, max_concurrency=1)
    writing.write(content(2, 2**21), url)


def test_a_kill_in_the_middle_of_an_upload_leaves_the_earlier_checkpoint(options):
    url, files = "s3://bucket/lr[0.1]/last.ckpt", AtomicCheckpointIO()
    files.save_checkpoint(content(1), url, storage_options=options)
    (outcome,) = run_processes(killed_in_an_upload, [{"AWS_EC2_METADATA_DISABLED": "true"}], url, options)
    assert outcome.exit_code == -signal.SIGKILL, outcome.output
    assert files.load_checkpoint(url)["global_step"] == 1
    assert [each.name for each in storage.children(files.locate(url).parent)] == ["last.ckpt"]
    files.remove_checkpoint(url)
    assert not files.locate(url).exists()


def sharded(rank, url, options, is_killed):
    storage.configure([url], options)
    strategy = {"fsdp": True, "backend": "eager"}
    fitter = trainer(strategy, 2, max_epochs=2 if is_killed else 3)
    fitter.fit(module := Classifier("AdamW", lr=0.1), loader(16), ckpt_path=None if is_killed else url)
    fitter.save_checkpoint(url)
    if is_killed:
        upload = storage.Remote.upload
        storage.Remote.upload = lambda self, file: (
            os.kill(os.getpid(), signal.SIGKILL) if self.name == "rest.pt" else upload(self, file)
        )
        fitter.save_checkpoint(url)
    trainer(strategy, 2, max_epochs=3).fit(unbroken := Classifier("AdamW", lr=0.1), loader(16))
    assert_close(module.state_dict(), unbroken.state_dict(), 0)
    return module.state_dict()


def test_a_sharded_checkpoint_outlives_a_kill_and_resumes_exactly(options):
    url, quiet = "s3://bucket/sharded[1]/last.ckpt", {"AWS_EC2_METADATA_DISABLED": "true"}
    killed = run_processes(
        sharded, [each | quiet for each in environments(2)], url, options, True, wait_for=[0]
    )
    assert killed[0].exit_code == -signal.SIGKILL, show(killed)
    resumed = run_processes(sharded, [each | quiet for each in environments(2)], url, options, False)
    assert [each.exit_code for each in resumed] == [0, 0], show(resumed)
    saved = storage.at(url, options)
    assert_close(folder_reading.read(saved)["state_dict"], resumed[0].result, 0)
    assert len(storage.children(saved)) == 2, "`latest`, and the one save that it names"


def test_a_run_goes_on_from_its_url_on_a_machine_with_an_empty_disk(options, tmp_path, monkeypatch):
    secrets = [f"storage_options.{key}={value}" for key, value in options.items()]
    job = ["run_dir=s3://bucket/run", "resume=auto", "strategy.backend=eager", "trainer.devices=1", *secrets]
    for steps in (2, 4):
        (machine := tmp_path / str(steps)).mkdir()
        printed = run(*TRAIN, *job, f"trainer.max_steps={steps}", "trainer.log_every_n_steps=1", cwd=machine)
    assert "Resuming from s3://bucket/run/checkpoints/last.ckpt" in printed
    run_dir = storage.at("s3://bucket/run", options)
    storage.copy(run_dir / "metrics.csv", tmp_path / "metrics.csv")
    assert [row["step"] for row in rows(tmp_path / "metrics.csv") if row["train/loss"]] == list("0123")
    assert (run_dir / "summary.json").exists() and not list(tmp_path.rglob("*.ckpt"))
    assert not any(b"very-secret" in file.read_bytes() for file in run_dir.files())

    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setenv("FSSPEC_S3", "{}")
    assert export.main(["run=s3://bucket/run", "to=s3://bucket/model", *secrets]) == 0
    saved = reading.read(run_dir / "checkpoints/last.ckpt")["state_dict"]
    exported = load((run_dir.parent / "model/model.safetensors").read_bytes())
    assert torch.equal(exported["0.0.weight"], saved["model.0.0.weight"])


def test_the_compile_cache_is_kept_and_capped_at_a_url(options, monkeypatch):
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 1500)
    cache = compile_cache.Cache(storage.at("s3://bucket/cache", options))
    cache.write(b"a" * 32, b"1" * 1000)
    assert (cache.read(b"a" * 32), cache.read(b"b" * 32)) == (b"1" * 1000, None)
    cache.write(b"b" * 32, b"2" * 1000)
    assert len(storage.children(cache.folder)) == 1


def entries_after_a_compile(_):
    compile_cache.current = compile_cache.Cache(storage.at("memory://of-this-process"))
    compile_cache.load_or_compile(lambda: [b"program"], None, lambda: True, lambda: b"executable")
    return len(storage.children(compile_cache.current.folder))


def test_only_the_first_rank_uploads_what_all_have_compiled():
    assert run_ranks(entries_after_a_compile, 2) == [1, 0]


class Unsteady(MemoryFileSystem):
    """Fails the calls that `fails` picks by their number."""

    protocol, cachable = "unsteady", False
    calls, error = 0, ConnectionResetError

    @staticmethod
    def fails(number):
        return False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("unsteady://", "memory://"))

    def invalidate_cache(self, path=None):
        Unsteady.calls += 1
        if self.fails(self.calls):
            raise self.error("the store is down")


def test_what_is_transient_is_retried_and_no_error_means_no_checkpoint(monkeypatch):
    fsspec.register_implementation("unsteady", Unsteady, clobber=True)
    monkeypatch.setattr(calls, "_PAUSES", (0, 0))
    monkeypatch.setattr(Unsteady, "fails", staticmethod(lambda number: number % 3))
    assert newest_whole("unsteady://run") is None
    writing.write(content(5), "unsteady://run/last.ckpt")
    monkeypatch.setattr(Unsteady, "calls", 0)
    assert reading.read(newest_whole("unsteady://run"))["global_step"] == 5
    for error in (ConnectionResetError, PermissionError, RuntimeError):
        monkeypatch.setattr(Unsteady, "error", error)
        for healthy in range(100):
            monkeypatch.setattr(Unsteady, "calls", 0)
            monkeypatch.setattr(
                Unsteady, "fails", staticmethod(lambda number, healthy=healthy: number > healthy)
            )
            try:
                assert newest_whole("unsteady://run") == "unsteady://run/last.ckpt"
                break
            except DDPXError as refusal:
                assert "the store is down" in str(refusal)
        assert 5 < healthy < 99


def test_a_store_with_no_client_names_the_extra(monkeypatch):
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda *_: __import__("no_such_client"))
    with pytest.raises(DDPXError, match=r"\[gcs\]"):
        storage.at("gs://bucket/run")
    assert storage.at("file:///a::b") == Path("/a::b")
