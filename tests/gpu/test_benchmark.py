"""What the GPU benchmark does only with a card, on a made-up one."""

import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.gpu import cuda_graph, session, stopwatch
from benchmarks.gpu import host as hosts
from benchmarks.gpu.backends import require_kind
from benchmarks.gpu.benchmark import Benchmark
from benchmarks.gpu.job import Job
from benchmarks.gpu.pool import Exit, Outcome
from benchmarks.gpu.session import FAIL, NOT_RUN, PASS, Row
from benchmarks.gpu.workloads import WORKLOADS, WithLoss, step_flops
from benchmarks.workloads import Batches, labelled

pytestmark = pytest.mark.eager


@pytest.fixture
def host(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$1" = --id=3 ] && echo "Card, 81920, 40960"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setattr("ddpx.host.hardware.gpus", lambda: 2)
    monkeypatch.setattr("ddpx.host.hardware.peak_flops_of", lambda name: 1e15)
    return hosts.find(is_rehearsal=False)


def test_tasks_share_the_free_memory_of_the_first_visible_card(host):
    assert (host.name, host.card, host.free_gigabytes) == ("Card", "3", 38)
    pytest.importorskip("torch_xla")
    _, part = Benchmark(host, "bench/resnet50/ddpx-xla".__eq__).parts
    assert part.task.environments[0]["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.200"
    assert part.task.gigabytes > 16


def test_the_table_compares_with_the_baseline_and_refuses_other_losses(host):
    def measured(step_ms, loss):
        figures = {"step_ms": step_ms, "windows_ms": [step_ms], "to_step_10_s": 3, "peak_gib": 2}
        return PASS, "", 0, figures | {"losses": {"10": 3.0, "20": loss}}

    rows = {
        "flops": (PASS, "", 0, {"flops": 2e12}),
        "lightning": measured(20, 2.0),
        "graph": measured(5, 2.002),
        "compile": measured(10, 2.1),
        "ddpx-eager": measured(10, float("nan")),
        "graph-compile": (NOT_RUN, "the time ran out"),
        "reduce-overhead": (FAIL, "a | b\n<c>"),
    }
    rows = {f"bench/bert/{name}": Row(f"bench/bert/{name}", *row) for name, row in rows.items()}
    benchmark = Benchmark(host, rows.__contains__)
    lines = {line.split("`")[1]: line for line in benchmark.table(benchmark.review(rows)).splitlines()[2:]}
    assert lines["graph"] == "| bert | `graph` | Card | 5 | 4.00 | 3 | 2.0 | 400 | 40.0% | 1e-03 |  |"
    assert "**FAIL**: its losses are 3 and 2.1, and the baseline's 3 and 2" in lines["compile"]
    assert FAIL in lines["ddpx-eager"]
    assert lines["graph-compile"].endswith("not run: the time ran out |")
    assert "Card" not in lines["graph-compile"]
    assert lines["reduce-overhead"].endswith("**FAIL**: a \\| b &lt;c> |")


def test_a_second_command_keeps_the_first_ones_results_and_takes_its_baseline(host, tmp_path):
    def command(folder, contender, result):
        benchmark = Benchmark(host, f"bench/bert/{contender}".__eq__)
        results = session._Results(tmp_path / folder, "", host.name, [benchmark])
        results.add(Outcome(benchmark.parts[-1].task, [Exit(code=0, result=result)]))
        return results.text()

    measures = {"step_ms": 1, "windows_ms": [1], "losses": {"10": 3.0, "20": 2.0}}
    assert "its losses are unchecked" in command("alone", "graph", measures)
    assert "it ended early, with no result" in command("quits", "graph", None)
    first = command("both", "lightning", measures)
    assert "against `lightning` in an earlier command" in command("both", "graph", measures)
    assert FAIL in command("both", "compile", measures | {"losses": {"10": 3.0, "20": 2.5}})
    assert (tmp_path / "both/earlier-001/results.md").read_text() == first


@pytest.mark.parametrize(("step_seconds", "timed_steps"), [(0.002, 600), (0.25, 10)])
def test_the_stopwatch_leaves_out_pauses_and_waits(monkeypatch, step_seconds, timed_steps):
    clock, results = SimpleNamespace(now=100.0), []

    def wait_for_card():
        clock.now += 50
        return [(90, 101), (103, 105), (500, 600)]

    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(stopwatch, "require_kind", lambda *_: None)
    monkeypatch.setattr(
        stopwatch, "worker", SimpleNamespace(wait_for_card=wait_for_card, finish_turn=results.append)
    )
    watch, step = stopwatch.Stopwatch(torch.nn.Linear(1, 1), "gpu"), 0
    while not results:
        watch.after(step)  # A batch that only accumulates.
        clock.now += step_seconds if (step := step + 1) > 10 else 1
        watch.losses[step] = 1.0
        watch.after(step)
    (measures,) = results
    assert measures["to_step_10_s"] == 7 and measures["timed_steps"] == timed_steps
    assert measures["step_ms"] == pytest.approx(1000 * step_seconds)


def test_a_run_on_the_cpu_cannot_pass_for_one_on_a_gpu():
    with pytest.raises(AssertionError, match="it ran on a CPU, not on a GPU"):
        require_kind(torch.device("cpu"), "gpu")


@pytest.mark.parametrize("touch", [lambda x: float(x.detach().sum()), lambda x: torch.tensor(1.0)])
def test_the_rehearsal_refuses_a_step_that_a_cuda_graph_could_not_hold(touch):
    model = torch.nn.Linear(2, 10)
    model.register_forward_hook(lambda module, inputs, output: output * touch(output))
    workload = replace(WORKLOADS["bert"], batch=partial(labelled, (4, 2)))
    given = {"model": WithLoss(model), "batches": Batches(workload, 0, steps=9), "stopwatch": mock.Mock()}
    with pytest.raises(RuntimeError, match="A CUDA graph cannot hold"):
        cuda_graph.train(Job(workload=workload, device_type="cpu", **given))


# Millions of parameters, and a step's teraflops, from the models' shapes.
SIZES = {
    "lora": (135.4, 2.44),
    "bert": (109.5, 2.15),
    "resnet18": (11.2, 0.0557),
    "resnet50": (25.6, 3.11),
    "vit": (86.6, 13.5),
    "gpt2": (124.4, 7.0),
}


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.slow
def test_the_full_size_workloads_are_the_models_that_they_name(name):
    pytest.importorskip({"lora": "peft", "vit": "timm"}.get(name, "transformers"))
    with torch.device("meta"):
        millions = sum(each.numel() for each in WORKLOADS[name].model().parameters()) / 1e6
    assert (millions, step_flops(WORKLOADS[name]) / 1e12) == pytest.approx(SIZES[name], rel=0.02)
