"""One rank of a job: `python -m ddpx.cli.job.rank RUN_FOLDER`. Rank 0 starts the others the same way."""

import sys
from pathlib import Path

from ddpx.cli.config import hiding
from ddpx.cli.folder import claims
from ddpx.cli.folder.run_folder import RunFolder
from ddpx.host import imports
from ddpx.storage import secrets

if __name__ == "__main__":
    if secrets.known():
        hiding.on_screen()
    with claims.inherited():
        with imports.uncollected():
            from ddpx.cli.job import training
        sys.exit(training.main(RunFolder(Path(sys.argv[1]))))
