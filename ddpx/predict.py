"""Classify images or texts that have no labels, with a run's weights.

    python -m ddpx.predict run=FOLDER data=PATH to=FILE.csv|.jsonl [checkpoint=last|best|PATH] [base=FOLDER]

`data` is an image, a folder of images, or a file or folder of texts. Each row of `to` says which file or line
it is of, and gives the class's name and its probability. Any key of the run's config can be set, as in
data.text_column=body, data.batch_size=128 or strategy.backend=eager.
"""

import sys
from collections.abc import Sequence

from ddpx import storage
from ddpx.cli import saved_job, saved_run
from ddpx.errors import DDPXError

_KEYS = ("run", "checkpoint", "data", "to", "base")


def _predict(given: Sequence[str]) -> None:
    own, overrides = saved_run.split_arguments(given, _KEYS)
    if not {"data", "to"} <= own.keys():
        raise DDPXError("Name what to classify with data=PATH, and the file to write with to=FILE.csv.")
    saved_job.check_file_of_rows("to", own["to"])
    run = saved_run.SavedRun.find(own.get("run"), own.get("checkpoint"))
    config = saved_job.config_of(run, overrides, own.get("base"))
    storage.configure(own.values(), config.storage_options)
    request = {"checkpoint": str(run.checkpoint), "unlabelled": own["data"], "predictions": own["to"]}
    saved_job.start(config, request | {"base": own.get("base")})


def main(arguments: Sequence[str] | None = None) -> int:
    return saved_run.run_command(_predict, arguments, __doc__)


if __name__ == "__main__":
    sys.exit(main())
