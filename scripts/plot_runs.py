"""Plot runs' curves together: python scripts/plot_runs.py OUTPUT.svg RUN_FOLDER... Needs matplotlib."""

import csv
import json
import sys
from pathlib import Path

from matplotlib import pyplot


def curve(run: Path, metric: str) -> tuple[list[int], list[float]]:
    with open(run / "metrics.csv", encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row.get(metric)]
    return [int(row["step"]) + 1 for row in rows], [float(row[metric]) for row in rows]


def main(output: Path, runs: list[Path]) -> None:
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (loss, accuracy) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for run in runs:
        label = json.loads((run / "summary.json").read_text(encoding="utf-8"))["strategy"]
        loss.plot(*curve(run, "train/loss"), label=label, linewidth=1)
        accuracy.plot(*curve(run, "val/accuracy"), label=label, marker="o")
    loss.set(title="Training loss (first replica's batch)", xlabel="step")
    accuracy.set(title="Validation accuracy", xlabel="step")
    accuracy.legend()
    figure.savefig(output, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
