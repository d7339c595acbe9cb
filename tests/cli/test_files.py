"""The CSV and JSON files that runs and sweeps write."""

import json
import math

from ddpx.cli.callbacks.metrics_file import MetricsFile
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.cli.sweeps.sweep import Sweep
from tests.cli.commands import rows


def test_a_resumed_run_keeps_earlier_rows_and_replaces_repeated_ones(tmp_path):
    first = MetricsFile(tmp_path)
    for step in range(4):
        first.log_metrics({"loss": step}, step)
    with open(tmp_path / "metrics.csv", "a") as file:
        file.write("1")  # What a kill left of step 10.
    second = MetricsFile(tmp_path)
    second.keep_rows(lambda number: number < 2)
    second.log_metrics({"loss": 20}, 2)
    second.log_metrics({"=A1": 7}, 2)
    assert [list(row.values()) for row in rows(tmp_path / "metrics.csv")] == [
        ["0", "", "0.0"],
        ["1", "", "1.0"],
        ["2", "", "20.0"],
        ["2", "7.0", ""],
    ]
    assert list(rows(tmp_path / "metrics.csv")[0]) == ["step", "'=A1", "loss"]
    assert [row["step"] for row in rows(tmp_path / "metrics.csv.kept-1")][:4] == list("0123")


def test_the_table_puts_a_diverged_job_last_and_holds_no_formula(tmp_path):
    for job, (note, accuracy) in enumerate([("-1", math.nan), ("@SUM(A1)", 0.5), ("-A1", 0.9)]):
        (tmp_path / f"{job}/.hydra").mkdir(parents=True)
        (tmp_path / f"{job}/.hydra/overrides.yaml").write_text(json.dumps([f"+task.note={note}"]))
        RunFolder(tmp_path / str(job)).write_summary(metrics={"accuracy": accuracy})
    assert Sweep(folder=tmp_path, metric="accuracy", mode="max", earlier={}).finish()
    table = [(row["task.note"], row["accuracy"]) for row in rows(tmp_path / "results.csv")]
    assert table == [("'-A1", "0.9"), ("'@SUM(A1)", "0.5"), ("-1", "")]
    assert "NaN" not in (tmp_path / "0/summary.json").read_text()
