"""Call a function in fresh processes, one a rank.

The function travels by cloudpickle, so it may come from a notebook, and a script needs no main guard.
Forking is no option: XLA's and OpenMP's threads do not survive it.
"""

import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from ddpx.errors import DDPXError
from ddpx.host.processes import Children, describe_exit


def spawn(
    function: Callable[[], Any], environments: Sequence[dict[str, str]], children: Children | None = None
) -> list[Any]:
    """Run `function()` once in each environment, and return the results in order."""
    children = children or Children()
    with tempfile.TemporaryDirectory(prefix="ddpx-") as name:
        folder = Path(name)
        try:
            (folder / "call").write_bytes(pickle.dumps(sys.path) + cloudpickle.dumps(function))
        except (TypeError, pickle.PicklingError) as error:
            raise DDPXError(
                f"The function and all that it uses must be picklable to launch: {error}"
            ) from error
        command = [sys.executable, "-c", f"import {__name__} as spawn; spawn.work()", name]
        try:
            for index, environment in enumerate(environments):
                children.start(index, [*command, str(index)], environment)
            failed = children.wait()
        except BaseException:
            children.stop(grace=0)
            raise
        # The first traceback written is the cause. Later ones are the other ranks noticing.
        raised = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        children.stop()
        killed = [describe_exit(index, code) for index, code in failed.items() if code < 0 or not raised]
        if failed:
            raise DDPXError("; ".join(killed) or f"rank {raised[0].stem} raised:\n{raised[0].read_text()}")
        results = [folder / f"{index}.result" for index in range(len(environments))]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def work() -> None:
    folder, index = Path(sys.argv[1]), sys.argv[2]
    try:
        with (folder / "call").open("rb") as call:
            sys.path[:] = pickle.load(call)
            function = pickle.load(call)
        (folder / f"{index}.result").write_bytes(cloudpickle.dumps(function()))
    except Exception:
        (folder / f"{index}.error").write_text(traceback.format_exc())
        raise
