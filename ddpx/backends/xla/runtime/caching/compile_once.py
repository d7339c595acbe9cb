"""Lets one process on a host compile a graph while the others wait for it, and leave it their cores.

A lock would keep them waiting for a process that is suspended. So the one that compiles keeps touching a
marker, and the others wait only while it does.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_BEAT_SECONDS, SILENT_SECONDS = 0.05, 5.0


def _wait_while_touched(marker: Path) -> None:
    touched, since = None, time.monotonic()
    with contextlib.suppress(OSError):  # It is removed when the compile ends.
        while time.monotonic() - since < SILENT_SECONDS:
            if (latest := marker.stat().st_mtime_ns) != touched:
                touched, since = latest, time.monotonic()
            time.sleep(_BEAT_SECONDS)
        marker.unlink()


def _keep_touching(marker: Path, done: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while not done.wait(10 * _BEAT_SECONDS):
            marker.touch()
        marker.unlink()


@contextlib.contextmanager
def after_any_other(marker: Path) -> Iterator[bool]:
    """Says whether it has waited for another process. If not, later ones wait for the end of this block."""
    has_waited, beats, done = False, None, threading.Event()
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        _wait_while_touched(marker)
        has_waited = True
    except OSError:  # Nothing could be passed on through this folder.
        pass
    else:
        (beats := threading.Thread(target=_keep_touching, args=(marker, done), daemon=True)).start()
    try:
        yield has_waited
    finally:
        done.set()
        if beats is not None:
            beats.join()
