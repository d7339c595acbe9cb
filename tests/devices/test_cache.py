"""The compile cache, at a plugin's entry and in the CPU client."""

import os
import signal
import stat
import threading
import time
from pathlib import Path

import pytest
import torch

import ddpx
from ddpx.backends.xla.runtime import pjrt_table, stand_in
from ddpx.backends.xla.runtime.caching import compile_cache, compile_once
from ddpx.collectives import job
from ddpx.host import processes
from tests.devices import fakes
from tests.harness import assert_close, run_ranks


class WithTestStep(fakes.Regression):
    def test_step(self, batch, batch_idx):
        self.log("sum", self.layers(batch).sum())


def fit_and_test(_, kind, folder):
    fakes.STAND_INS[kind]()
    os.environ.update(XDG_CACHE_HOME=str(folder), DDPX_CACHE_DIR="")
    trainer = fakes.trainer(strategy="ddpx", accelerator=kind, devices=1)
    trainer.fit(module := WithTestStep())
    (result,) = trainer.test(module, module.train_dataloader(), verbose=False)
    report = trainer.strategy.report()
    return (report["compiles"], report["compile_cache_hits"]), torch.tensor(result["sum"])


@pytest.mark.parametrize("kind", ["cpu", "tpu"])
def test_a_second_run_compiles_nothing_and_a_damaged_entry_is_a_miss(tmp_path, kind):
    def run():
        return run_ranks(fit_and_test, 1, kind, tmp_path, join=False)[0]

    (first, expected), (second, loaded) = run(), run()
    (folder,) = (tmp_path / "ddpx").iterdir()
    entry = next(folder.iterdir())
    entry.write_bytes(entry.read_bytes()[:-9] + b"a bad bit")
    third, mended = run()
    assert (first, second, third) == ((2, 0), (0, 2), (1, 1))
    assert_close([loaded, mended], [expected] * 2, 0)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, folder.parent)} == {0o700}


def awkward_places(_):
    fakes.use_gpu_stand_in()
    Path("home").touch()
    os.environ["XDG_CACHE_HOME"] = "home"
    assert_close(fakes.fit(strategy="ddpx", accelerator="gpu")[0], fakes.fit(accelerator="cpu")[0])
    with pytest.raises(ddpx.DDPXError, match="cache_dir=home/x cannot hold"):
        fakes.fit(strategy=ddpx.DDPXStrategy(cache_dir="home/x"), accelerator="gpu")

    os.environ["DDPX_CACHE_DIR"] = "memory://cache"
    processes.GRACE_SECONDS = 600  # On a busy machine, the compile would be taken for one that is stuck.
    device, read = ddpx.init("gpu"), compile_cache.Cache.read
    # The graph is still to start, and needs Python, when the interrupted process exits.
    execute = pjrt_table.replace(
        stand_in.library(), pjrt_table.Entry.EXECUTE, lambda address: time.sleep(1) or execute(address)
    )
    compile_cache.Cache.read = lambda *given: signal.raise_signal(signal.SIGINT) or read(*given)
    with pytest.raises(KeyboardInterrupt):
        (torch.ones(3).to(device) * 5).cpu()
    assert len(compile_cache.current.folder.iterdir()) == 1
    return job.current().backend.statistics().compile_cache_hits


def test_a_home_that_cannot_be_written_costs_nothing_and_ctrl_c_in_a_compile_is_no_crash():
    assert run_ranks(awkward_places, 1, join=False) == [0]


def test_the_key_covers_the_flags_and_the_oldest_entries_go(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "current", compile_cache.chosen(tmp_path))
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 2500)

    def is_loaded(program):
        loaded = []
        compile_cache.load_or_compile(lambda: [program], loaded.append, lambda: True, lambda: program * 1000)
        for entry in compile_cache.current.folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        return loaded == [program * 1000]

    assert list(map(is_loaded, (b"a", b"b", b"a", b"c", b"a", b"b"))) == [
        False,
        False,
        True,
        False,
        True,
        False,
    ]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--another")
    assert not is_loaded(b"b")


@pytest.mark.parametrize("fate", ["compiles", "fails", "is killed"])
def test_a_graph_that_another_is_compiling_is_waited_for_while_that_one_lives(tmp_path, monkeypatch, fate):
    monkeypatch.setattr(compile_cache, "current", cache := compile_cache.chosen(tmp_path))
    monkeypatch.setattr(compile_once, "SILENT_SECONDS", 0.2 if fate == "is killed" else 60)
    has_begun, is_awaited, events, wait = (
        threading.Event(),
        threading.Event(),
        [],
        compile_once._wait_while_touched,
    )
    monkeypatch.setattr(compile_once, "_wait_while_touched", lambda marker: is_awaited.set() or wait(marker))

    def get(compile):
        compile_cache.load_or_compile(lambda: [b"graph"], events.append, compile, lambda: b"loaded")

    def first():
        return has_begun.set() or (is_awaited.wait(60) and fate == "compiles")

    if fate == "is killed":
        (cache.folder / f"{cache.key_of(lambda: [b'graph']).hex()}.compiling.partial").touch()
    else:
        threading.Thread(target=get, args=(first,)).start()
        assert has_begun.wait(60)
    get(lambda: events.append("compiled") is None)
    assert is_awaited.is_set() and events == ([b"loaded"] if fate == "compiles" else ["compiled"])
    assert [each.suffix for each in cache.folder.iterdir()] == [""]


def test_a_user_with_no_home_goes_without(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "DDPX_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert compile_cache.chosen(None) is None


def test_a_folder_that_another_user_could_fill_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "executables-4321").mkdir()
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    with pytest.raises(ddpx.DDPXError, match="another user"):
        compile_cache.chosen(tmp_path)
