"""Give each of a sweep's jobs devices of its own, where the launcher starts many on one host."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ddpx.host import hardware

_VARIABLES = {"gpu": "CUDA_VISIBLE_DEVICES", "tpu": "TPU_VISIBLE_CHIPS"}


@contextlib.contextmanager
def leased(folder: Path, kind: str, count: int) -> Iterator[dict[str, str]]:
    """Wait until `count` devices are free, and give the variables that confine a job to them."""
    listed = [name.strip() for name in os.environ.get(_VARIABLES[kind], "").split(",") if name.strip()]
    present = hardware.device_count(kind)
    names = listed[:present] or [str(index) for index in range(present)]
    host = folder / ".devices" / socket.gethostname()
    taken: list[str] = []
    host.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as locks:
        # One job collects at a time. Two that each held a part could wait for ever.
        with FileLock(host / "turn"):
            while True:
                for index, name in enumerate(names):
                    if len(taken) < count and name not in taken:
                        with contextlib.suppress(Timeout):
                            locks.enter_context(FileLock(host / str(index), timeout=0))
                            taken.append(name)
                if len(taken) == min(count, len(names)):
                    break
                time.sleep(0.2)
        yield {_VARIABLES[kind]: ",".join(sorted(taken, key=names.index))}
