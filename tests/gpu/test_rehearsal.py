"""`scripts/gpu-suite` and `scripts/bench --device gpu` themselves, on the CPU."""

import json
import os
import signal
import subprocess
import sys

import pytest

from benchmarks.gpu.session import NOT_RUN, PASS
from tests.gpu.__main__ import main
from tests.gpu.test_pool import wait_until
from tests.harness import ROOT


def start(folder, script, *arguments):
    command = [ROOT / "scripts" / script, "--rehearse", "--output=results", *arguments]
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def rows_in(folder):
    return {row["name"]: row for row in json.loads((folder / "results/results.json").read_text())["rows"]}


def rehearse(folder, minutes, *parts):
    with start(folder, "gpu-suite", f"--minutes={minutes}", *parts) as process:
        printed = process.stdout.read()
    assert process.returncode == 0, printed + (folder / "results/failures.log").read_text()
    assert printed == (folder / "results/results.md").read_text()
    assert "A rehearsal" in printed.splitlines()[0]
    assert {row["result"] for row in rows_in(folder).values()} == {PASS}
    return printed


def test_a_slice_of_the_rehearsal_passes_and_says_what_it_is(tmp_path):
    checks = [
        "eager/recipe/digits",
        "eager/two/preemption",
        "eager/two/dies",
        "eager/two/skips",
        "xla/two/fsdp",
    ]
    runs = [f"bench/lora/{name}" for name in ("lightning", "ddpx-eager", "reduce-overhead", "graph")]
    printed = rehearse(tmp_path, 9, *checks, *runs)
    assert rows_in(tmp_path).keys() == {*checks, *runs, "bench/lora/flops"}
    assert printed.count("| CPU (rehearsal) |") == len(checks + runs)
    assert printed.count("in place of a CUDA graph") == 2
    assert all(rows_in(tmp_path)[name]["measures"]["off_by"] < 1e-3 for name in runs)


@pytest.mark.timeout(1900)
@pytest.mark.slow
def test_the_whole_rehearsal_passes(tmp_path):
    rehearse(tmp_path, 30)


@pytest.mark.slow
def test_an_interrupted_benchmark_keeps_its_rows(tmp_path):
    def has_a_row():
        rows = rows_in(tmp_path) if (tmp_path / "results/results.json").exists() else {}
        return any("step_ms" in row["measures"] for row in rows.values())

    with start(tmp_path, "bench", "--device", "gpu", "--jobs=1") as process:
        try:
            wait_until(has_a_row)
        finally:
            process.send_signal(signal.SIGTERM)
        printed = process.stdout.read()
    assert process.returncode == 3
    assert rows_in(tmp_path)["bench/lora/lightning"]["result"] == PASS
    assert f"{NOT_RUN}: the run was interrupted before its start" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eagre", "no part is named eagre"),
        ("one/dies", "no part is named one/dies"),
        ("eager/zero --skip zero", "leaves no part"),
        ("--minutes 0", "--minutes"),
        ("--rehearse --jobs 0", "--jobs"),
        ("eager", "This host has no GPU"),
    ],
)
@pytest.mark.eager
def test_bad_arguments_are_refused(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr("ddpx.host.hardware.gpus", lambda: 0)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.eager
def test_parts_are_chosen_by_the_words_of_their_names(capsys):
    assert main(["--list", "eager/zero", "--skip", "one", "gpt2/graph"]) == 0
    assert capsys.readouterr().out.split() == ["eager/two/zero", "bench/gpt2/graph"]
