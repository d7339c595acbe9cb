"""Say where a step's graph was cut, and that a long compile is under way."""

import functools
import threading
import time

from ddpx.log import log
from ddpx.xla import lazy
from ddpx.xla.reads import Read
from ddpx.xla.step.executed_code import is_library

_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 5, 20


def describe_read(read: Read) -> str:
    frames = [frame for frame in read.stack if not is_library(frame.filename)]
    # With no code of the user's on the stack, name the innermost library that is not torch or ddpx.
    frames += [
        frame for frame in read.stack if not any(f"/{n}/" in frame.filename for n in ("torch", "ddpx"))
    ]
    inside = read.stack[: read.stack.index(frames[0])] if frames else []
    place = f"{frames[0].filename}:{frames[0].lineno}" if frames else "the step"
    if any("/torchmetrics/" in frame.filename for frame in inside):
        return (
            f"{place} calls torchmetrics, which reads from the device and cuts the graph. "
            "Pass validate_args=False."
        )
    if read.fallback_op:
        return (
            f"{place} uses {read.fallback_op}, which XLA cannot run. It falls back to the CPU "
            "and cuts the graph. Prefer ops with static shapes, such as torch.where to a boolean mask."
        )
    return (
        f"{place} reads a value from the device, which cuts the graph. Keep it a tensor "
        "(log the tensor itself; use torch.where for an `if`), or read it outside the step."
    )


class _CompileClock:
    """Shows that a long compile is under way, from a thread, since XLA has the caller's."""

    def __init__(self) -> None:
        self.step_name: str | None = None
        threading.Thread(target=self._run, name="ddpx-compile-clock", daemon=True).start()

    def _run(self) -> None:
        elapsed, compiles = 0, -1
        while True:
            time.sleep(1)
            if (name := self.step_name) is None or not lazy.is_compiling():
                elapsed = 0
                continue
            elapsed, compiles = elapsed + 1 if compiles == lazy.compiles() else 1, lazy.compiles()
            if elapsed == _FIRST_NOTICE_SECONDS or elapsed % _NOTICE_SECONDS == 0:
                log.info(f"Compiling the {name}: {elapsed} s so far.")


compile_clock = functools.cache(_CompileClock)
