"""One rank of a job: `python -m ddpx.cli.rank RUN_FOLDER`. Rank 0 starts the others the same way."""

import sys
from pathlib import Path

from ddpx.cli.run_folder import RunFolder
from ddpx.host import imports

if __name__ == "__main__":
    with imports.uncollected():
        from ddpx.cli import job
    sys.exit(job.main(RunFolder(Path(sys.argv[1]))))
