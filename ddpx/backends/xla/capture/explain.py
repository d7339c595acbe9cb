"""Say why a step compiled again, where its graph was cut, and that a long compile is under way."""

import functools
import threading
import time
from typing import NamedTuple

from ddpx.backend import Call
from ddpx.backends.xla.capture import arguments, public_values
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.reads import Read
from ddpx.capture.call_log import CallLog
from ddpx.log import log

_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 5, 20


class Traced(NamedTuple):
    signature: arguments.Signature
    values: dict[str, str]
    calls: CallLog


def describe_recompile(
    call: Call, earlier: Traced, now: Traced, reads: list[Read], moving_slice: str | None
) -> tuple[str, bool]:
    """The reason, and whether the caller expected it."""
    if causes := arguments.tensor_changes(earlier.signature, now.signature):
        reason, shapes = "; ".join(causes[:3]), arguments.reshapings(earlier.signature, now.signature)
        if excuse := shapes and call.why_expected(shapes):
            return f"{excuse}: {reason}", True
        is_a_length = any(new and old[1:] != new[1:] for old, new in shapes or ())
        return f"{reason}. {call.length_hint}" if is_a_length else reason, False
    values = public_values.changes(earlier.values, now.values)
    causes = [*arguments.value_changes(earlier.signature, now.signature), *values][:3]
    if cut := next((read for read in reads if read.cuts_graph), None):
        causes.insert(0, f"the graph depends on a value that {cut.line} reads from the device")
    if moving_slice:
        causes.append(
            f"{moving_slice} writes to a slice that moves. From now on its bounds are inputs of the graph. "
            "A mask and torch.where would save this compile"
        )
    elif difference := now.calls.difference_from(earlier.calls):
        causes.append(difference)
    otherwise = (
        f"from {now.calls.first_line} on it makes the same calls, but keeps other tensors, or finds state "
        "that an earlier step made. Make such state before the first step"
    )
    return "; ".join(causes) or otherwise, False


def describe_read(read: Read) -> str:
    place = read.line
    if read.host_work:
        return f"{place} calls {read.host_work}, which runs on the host and so cuts the graph."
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
