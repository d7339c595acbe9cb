"""Sweeps, over the user's own module as the manual shows it."""

import re
from pathlib import Path

import pytest
import yaml

from tests.cli.commands import TRAIN, rows, run, summary

MANUAL = Path(__file__).parents[2] / "docs" / "recipes.md"


@pytest.fixture
def own_folder(tmp_path):
    files = re.findall(r"```\w+\n(# (mine\.\w+)\n.*?)```", MANUAL.read_text(), re.DOTALL)
    assert [name for _, name in files] == ["mine.py", "mine.yaml"]
    assert sum(text.count("\n") for text, _ in files) < 30
    for text, name in files:
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_sweep_outlives_its_failed_jobs_and_ranks_the_rest(own_folder):
    sweep = ["-m", "recipe=mine.yaml", "trainer.devices=2,1", "seed='=1+1',0", "logger=tensorboard"]
    printed = run(*TRAIN, *sweep, "strategy.backend=eager", "hydra.sweep.dir=sweep", cwd=own_folder, status=1)

    assert sorted(path.name for path in (own_folder / "sweep").glob("?")) == ["0", "1", "2", "3"]
    table = rows(own_folder / "sweep/results.csv")
    # One replica takes twice the steps, so it ends with the lower loss.
    assert [row["job"] for row in table] == ["3", "1", "0", "2"]
    for row in table[:2]:
        folder = own_folder / "sweep" / row["job"]
        assert summary(folder)["world_size"] == int(row["trainer.devices"])
        assert summary(folder)["metrics"]["train/loss"] == float(row["train/loss"])
        assert list(folder.glob("tensorboard/events.*")) and rows(folder / "metrics.csv")
    assert all(row["status"].startswith("failed: seed='=1+1'") for row in table[2:])
    assert re.search(r"^job +trainer.devices +seed +train/loss +status\n3 +1 +0 ", printed, re.MULTILINE)


@pytest.mark.slow
def test_an_optuna_study_through_submitit_follows_the_metrics_mode(own_folder):
    study = ["-m", "hydra/sweeper=optuna", "hydra/launcher=local", "hydra.sweeper.n_trials=2"]
    job = ["recipe=mine.yaml", "strategy=ddp", "trainer.devices=1", "task.lr=interval(0.001,0.01)"]
    run(*TRAIN, *study, *job, "metric.mode=max", "hydra.sweep.dir=study", cwd=own_folder)

    best, other = rows(own_folder / "study/results.csv")
    assert float(best["train/loss"]) > float(other["train/loss"])
    found = yaml.safe_load((own_folder / "study/optimization_results.yaml").read_text())
    assert found["best_value"] == float(best["train/loss"])
    assert found["best_params"] == {"task.lr": float(best["task.lr"])}
