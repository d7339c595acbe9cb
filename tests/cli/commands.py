"""Run the command line as a user does: a real process, from a folder of their own, with a deadline."""

import contextlib
import csv
import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

TRAIN = (sys.executable, "-m", "ddpx.train")


def run(*command, cwd, status=0, env=None, deadline=400):
    """Return what the command printed. It must end with `status` and leave no process behind."""
    mark = uuid.uuid4().hex
    # Earlier tests may have left Lightning's launch variables in this process.
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("LOCAL_", "MASTER_", "PL_", "WORLD_"))
    }
    env = inherited | {"DDPX_TEST_MARK": mark, "XDG_CACHE_HOME": str(Path(cwd, ".cache"))} | (env or {})
    # A file, since a stray process would keep a pipe open and hide that it outlived the command.
    with tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(
                list(map(str, command)), cwd=cwd, env=env, stdout=output, stderr=output, timeout=deadline
            )
        finally:
            _, strays = psutil.wait_procs(_marked(mark), timeout=10)
            strays = [process for process in strays if process.status() != psutil.STATUS_ZOMBIE]
            for process in strays:
                process.kill()
        output.seek(0)
        printed = output.read().decode()
    assert done.returncode == status, printed
    assert not strays, printed
    return printed


def _marked(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("DDPX_TEST_MARK") == mark:
                found.append(process)
    return found


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def rows(file):
    with open(file, newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))
