"""Say why a step compiled, where its graph was cut, and where the time went."""

import collections
import functools
import logging
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from ddpx.errors import DDPXError
from ddpx.runtime import xla
from ddpx.runtime.trace import Read
from ddpx.step.executed_code import is_library

log = logging.getLogger("ddpx")
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 5, 20


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up at each line, since notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"ddpx: {record.getMessage()}", file=sys.stderr, flush=True)


if not log.handlers:
    log.addHandler(_Stderr())
    log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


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


@dataclass
class Journal:
    """What happened in the steps of one run."""

    strict: bool = False
    # Only one rank speaks of what all ranks do alike.
    speaks: bool = True
    graphs: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    cuts: list[str] = field(default_factory=list)
    _said: set[str] = field(default_factory=set)

    def say_once(self, message: str, key: str | None = None) -> None:
        if (key or message) not in self._said:
            self._said.add(key or message)
            if self.speaks:
                log.warning(message)

    def note_graph(
        self, name: str, step: int, reason: str, is_expected: bool, compiles: int, seconds: float
    ) -> None:
        self.graphs.append(
            {
                "name": name,
                "step": step,
                "reason": reason,
                "expected": is_expected,
                "compiles": compiles,
                "seconds": seconds,
            }
        )
        self.seconds["compile"] += seconds
        if not is_expected:
            message = f"The {name} compiled again at step {step}: {reason}."
            if self.strict:
                raise DDPXError(f"{message} (strict=True)")
            # Ranks see different batches, so any rank may be the only one to know.
            if f"{name} {reason}" not in self._said:
                self._said.add(f"{name} {reason}")
                log.warning(message)

    def note_reads(self, name: str, reads: list[Read]) -> None:
        for read in reads:
            if read.cuts_graph or read.fallback_op:
                message = f"In the {name}, {describe_read(read)}"
                if self.strict:
                    raise DDPXError(f"{message} (strict=True)")
                if message not in self.cuts:
                    self.cuts.append(message)
                    self.say_once(message)


class _CompileClock:
    """Shows that a long compile is under way, from a thread, since XLA has the caller's."""

    def __init__(self) -> None:
        self.step_name: str | None = None
        threading.Thread(target=self._run, name="ddpx-compile-clock", daemon=True).start()

    def _run(self) -> None:
        elapsed, compiles = 0, -1
        while True:
            time.sleep(1)
            if (name := self.step_name) is None or not xla.is_compiling():
                elapsed = 0
                continue
            elapsed, compiles = elapsed + 1 if compiles == xla.compiles() else 1, xla.compiles()
            if elapsed == _FIRST_NOTICE_SECONDS or elapsed % _NOTICE_SECONDS == 0:
                log.info(f"Compiling the {name}: {elapsed} s so far.")


compile_clock = functools.cache(_CompileClock)
