"""A process that watches a rank whose GIL may never be released: sentinel.py PID LAUNCHER NAME.

Descriptor 3 has the rank's signals, which CPython writes with no GIL, and they are passed on to descriptor 4.
Descriptor 0 has its heartbeats: for how many seconds it may stay silent, and for how many after SIGTERM.
"""

import math
import os
import select
import signal
import sys
import time

TICK_SECONDS, _ORPHAN_SECONDS = 0.5, 5
# The rank has faulthandler print its stacks on this. Without a handler it does nothing.
PRINT_STACKS = signal.SIGURG
BEATS, SIGNALS, PASSED_ON = 0, 3, 4


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return True
    return False


def watch(pid: int, launcher: int, name: str) -> None:
    report_after = end_after = math.inf
    silence, is_terminated, has_reported = 0.0, False, False

    def report(outcome: str) -> None:
        print(f"ddpx: {name} has run no Python for {silence:.0f} s, {outcome}:", file=sys.stderr, flush=True)
        os.kill(pid, PRINT_STACKS)

    while os.getppid() == pid:
        ready = select.select([BEATS, SIGNALS], [], [], TICK_SECONDS)[0]
        silence += 0 if ready else TICK_SECONDS  # Not by the clock, which runs on while a job is suspended.
        if SIGNALS in ready:
            os.write(PASSED_ON, numbers := os.read(SIGNALS, 64))
            if signal.SIGTERM in numbers and not is_terminated:
                silence, is_terminated = 0, True
        if BEATS in ready:
            if not (beats := os.read(BEATS, 2**16)):
                return
            report_after, end_after = map(float, beats.split()[-2:])
            silence, has_reported, is_terminated = 0, False, is_terminated and end_after < math.inf
        is_orphan = launcher and silence > _ORPHAN_SECONDS and _is_gone(launcher)
        if is_orphan or (is_terminated and silence > end_after):
            report(f"and ends {'with its launcher' if is_orphan else 'on SIGTERM'}. It was here")
            time.sleep(TICK_SECONDS)
            if os.getppid() == pid:
                os.kill(pid, signal.SIGKILL)
            return
        if silence > report_after and not has_reported:
            has_reported = True
            report("since a call holds the GIL. It is here")


if __name__ == "__main__":
    watch(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
