"""What runs inside each of the pool's processes. It imports no torch before the environment is set."""

import atexit
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

SHOW_STACKS = signal.SIGUSR2
_pipe: Connection


def wait_for_card() -> list[tuple[float, float]]:
    """Return once no other task runs, with the spans of `time.monotonic()` in which tasks were paused."""
    _pipe.send(("ready", None))
    return _pipe.recv()


def finish_turn(result: Any) -> NoReturn:
    """End a timed task from the middle of its training loop, so that the others can go on at once."""
    _pipe.send(("result", result))
    sys.stdout.flush()
    os._exit(0)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def main(call: bytes, environment: Mapping[str, str], folder: Path, log: Path, pipe: Connection) -> None:
    global _pipe
    _pipe = pipe
    os.setpgid(0, 0)  # The pool signals this process together with all that it starts.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    os.chdir(folder)
    os.environ.update(environment)
    try:
        pipe.send(("result", pickle.loads(call)()))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)  # ddpx's hook tells the other ranks.
        pipe.send(("error", "".join(traceback.format_exception_only(error)).strip()))
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # A forked process would leave without them.
