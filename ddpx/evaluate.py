"""Evaluate a run's weights, counting each sample once.

    python -m ddpx.evaluate run=FOLDER [checkpoint=last|best|PATH] [predictions=FILE.jsonl|.csv] [to=FILE]
                            [base=FOLDER]

The metrics go to FOLDER/evaluation.json, or to `to`. Any key of the run's config can be set, as in
trainer.devices=4, device=cpu or data.val=OTHER_DATA, and data=OPTION chooses another kind of data. `base` is
where the pretrained model that the run began with is now.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddpx import storage
from ddpx.cli import saved_job, saved_run

_KEYS = ("run", "checkpoint", "predictions", "to", "base")


def _request(run: saved_run.SavedRun, own: dict[str, str], overrides: dict[str, Any]) -> dict[str, Any]:
    result = storage.at(own["to"]) if "to" in own else (run.folder or Path()) / "evaluation.json"
    request: dict[str, Any] = {"checkpoint": str(run.checkpoint), "to": str(result)}
    request |= {key: own.get(key) for key in ("predictions", "base")}
    return request | saved_job.own_template(run, overrides)


def _evaluate(given: Sequence[str]) -> None:
    own, overrides = saved_run.split_arguments(given, _KEYS)
    saved_job.check_file_of_rows("predictions", own.get("predictions", ".csv"))
    run = saved_run.SavedRun.find(own.get("run"), own.get("checkpoint"))
    config = saved_job.config_of(run, overrides, own.get("base"))
    storage.configure(config.locations(), config.storage_options)
    saved_job.start(config, _request(run, own, overrides))


def main(arguments: Sequence[str] | None = None) -> int:
    return saved_run.run_command(_evaluate, arguments, __doc__)


if __name__ == "__main__":
    sys.exit(main())
