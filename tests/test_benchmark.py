"""The benchmark's arithmetic on made-up runs, and one short real run."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from benchmarks import jobs, peak, report, runner, speed_report

ROOT = Path(__file__).parents[1]


def run(contender: str, step_ms: float, loss: float = 2.0, **changes: Any) -> dict[str, Any]:
    measures = {
        "step_ms": step_ms,
        "host_ms": step_ms / 2,
        "usual_host_ms": 1,
        "warm_up_s": 1,
        "compiles": 1,
        "peak_mb": 700,
        "share_of_peak": 0.5,
        "relative": step_ms / 10,
        "margin": 0.04,
    }
    job = {"workload": "mlp", "contender": contender, "replicas": 1, "steps": 20}
    return job | measures | {"losses": {"10": 2.0, "20": loss}} | changes


def row(text: str, start: str) -> str:
    return next(line for line in text.splitlines() if line.startswith(f"| {start}"))


def test_targets_are_judged_in_the_right_direction() -> None:
    peers = [run("lightning-xla", 30, turns=5), run("ddp", 20, turns=5), run("ddp-compile", 12, turns=5)]
    slow = [run("ddpx-replay", 10, workload="vit"), run("ddp-tuned", 3, workload="vit")]
    text = speed_report.judged([run("ddpx-replay", 10), *peers, *slow])
    assert "| 3.00 | not run | 3.00 (≥ 3) pass |" in row(text, "Steps a second ÷ `lightning-xla`")
    assert "0.33 (≤ 0.2) **miss**" in row(text, "Host time")
    assert "| 1.20 | 0.30 | 0.60 (≥ 1.0) **miss** |" in row(
        text, "Steps a second ÷ the best native contender | 1"
    )
    assert "not run" in row(text, "Steps a second ÷ `ddp`")
    page = speed_report.expectations([run("ddpx-replay", 10), *peers])
    assert "| 3.00 ±4% | 2.00 ±4% | 1.20 ±4% |" in row(page, "mlp | 1")


def test_the_interval_is_students_and_flops_count_both_passes() -> None:
    mean, margin = runner.mean_and_margin([1.0, 2.0, 4.0])
    assert (mean, margin) == pytest.approx((2, 2 ** (4.3027 / 3**0.5) - 1), rel=1e-4)
    assert peak.step_flops("mlp") == 2 * 128 * 512 * (2 * 784 + 3 * 512 + 3 * 10)


@pytest.mark.parametrize("loss", [2.01, float("nan")])
def test_a_loss_that_differs_from_ddp_is_reported(loss: float) -> None:
    runs = [
        run("ddpx-replay", 1, loss),
        run("ddp", 1),
        run("xla-loop", 1, 2.0001),
        run("ddp", 1, 3.0, replicas=2),
    ]
    (problem,) = report.disagreements(runs)
    assert "ddpx-replay" in problem


def test_growth_and_scaling_are_judged() -> None:
    assert "+2.50% (< 2%) **miss**" in report.growth(
        [run("ddpx-replay", 1, warm_up_steps=5, growth_percent=2.5)]
    )
    few, many = (
        run("ddpx-replay", 1, workload="stack200", setup_s=1),
        run("ddpx-replay", 12, workload="stack2000", setup_s=9),
    )
    text = report.scaling([few, many])
    assert "9.0 (≤ 10) pass" in row(text, "Setup")
    assert "12.0 (≤ 3) **miss**" in row(text, "Host")


def test_jobs_are_compared_repeat_by_repeat_and_drawn(tmp_path: Path) -> None:
    from benchmarks.__main__ import write_section

    times = {"ddp": (10, 20, 30), "ddpx": (20, 25, 40), "ddpx-again": (8, 20, 40)}
    runs = [run(name, 1000 * each, workload="encoder") for name in times for each in times[name]]
    assert "| 0.75 (0.5 to 0.8) (≥ 0.74) pass | 1 (0.75 to 1.25) (≥ 0.91) pass |" in jobs.table(runs)
    (page := tmp_path / "page.md").write_text("![](benchmark.svg)\n<!-- jobs -->\n<!-- /jobs -->\n")
    write_section(page, "jobs", jobs.table(runs, is_judged=False) + "\n")
    texts = re.findall(r">([^<]+)</text>", (tmp_path / "benchmark.svg").read_text())
    assert {"encoder", "0.75", "1.00", "XLA, first run"} <= set(texts)


@pytest.mark.slow
def test_a_short_run_writes_its_tables_and_agrees_with_ddp(tmp_path: Path) -> None:
    page, output = tmp_path / "page.md", tmp_path / "runs.json"
    page.write_text("before\n<!-- speed -->\nstale\n<!-- /speed -->\nafter\n")
    options = "--workloads mlp --contenders ddpx-replay lightning-xla ddp --turns 2 --steps 10"
    command = [sys.executable, "-m", "benchmarks", *options.split(), f"--json={output}", f"--markdown={page}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    runs = {(run["contender"], run["replicas"]): run for run in json.loads(output.read_text())["runs"]}
    for replicas in (1, 2):
        assert runs["ddpx-replay", replicas]["compiles"] == 1
        ours, theirs = (runs[name, replicas]["losses"] for name in ("ddpx-replay", "ddp"))
        assert [ours["10"], ours["20"]] == pytest.approx([theirs["10"], theirs["20"]], rel=1e-5)
    assert runs["lightning-xla", 1]["compiles"] > 1
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("<!-- /speed -->\nafter\n")
    assert "stale" not in text and "±" in row(text, "mlp | 2") and str(tmp_path) not in text
    assert "≥" in result.stdout and "≥" not in text
