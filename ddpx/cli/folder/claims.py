"""Keep a second job out of a folder that a live one is using, on a disk or at a URL.

File locks do not reach an object store, nor the other hosts of many shared disks. So a job's first process
puts a claim in the folder, and then looks for others: of two that do so at once, at least one sees the other.
It proves that it is alive by rewriting a second file. A claim whose process is gone is removed: at once if
that ran on this machine, and otherwise once it has been watched for a while with no change.
"""

import contextlib
import json
import os
import re
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpx import storage
from ddpx.errors import DDPXError, os_errors_as
from ddpx.host import processes
from ddpx.log import log
from ddpx.storage import calls

_CLAIM = re.compile(r"\.claim-([0-9a-f]{32})\.json")
_HELD = "DDPX_CLAIMS"
_BEATS_A_TIMEOUT = 6


def _process(pid: int) -> str | None:
    """The process's start time, which tells it from a later one with its id, or None if it has ended."""
    try:
        state, *others = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in b"ZX" else others[18].decode()


def _machine() -> str | None:
    """A name that is equal for processes that can see one another in /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        is_own_proc = os.readlink("/proc/self") == str(os.getpid())
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
    return f"{socket.gethostname()} {boot} {namespace} {os.getuid()}" if is_own_proc else None


class Claim:
    def __init__(self, folder: storage.Place, name: str | None = None) -> None:
        self.folder, self.name = folder, name or uuid.uuid4().hex
        self._file, self._beat = (folder / f".claim-{self.name}.{kind}" for kind in ("json", "beat"))
        self._is_released = threading.Event()
        self._beating: threading.Thread | None = None

    def write(self, job: str, is_granted: bool) -> None:
        pid = os.getpid()
        record = {"job": job, "is_granted": is_granted, "host": socket.gethostname(), "pid": pid}
        record |= {"machine": _machine(), "started": _process(pid), "seconds": calls.timeout()}
        storage.write(self._file, json.dumps(record).encode())

    def read(self) -> dict[str, Any] | None:
        """The claim's record with its latest heartbeat, or None if it is gone."""
        try:
            record = json.loads(self._file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:  # As after a loss of power.
            record = {}
        with contextlib.suppress(FileNotFoundError):
            record["beat"] = self._beat.read_bytes()
        return record

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)
        self._beat.unlink(missing_ok=True)

    def keep_alive(self) -> None:
        def beat() -> None:
            # The main thread would sleep through a signal that came to this one.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while not self._is_released.wait(calls.timeout() / _BEATS_A_TIMEOUT):
                with contextlib.suppress(OSError):  # While the store is down, no other job can take it.
                    if not self._file.exists() and not self._is_released.is_set():
                        processes.exit_now(
                            f"This job's claim on {self.folder} was removed, as another job does if this one "
                            "shows no sign of life. It stops, so as to overwrite nothing."
                        )
                    storage.write(self._beat, uuid.uuid4().hex.encode())

        self._beating = threading.Thread(target=beat, name="ddpx-claim", daemon=True)
        self._beating.start()

    def release(self) -> None:
        self._is_released.set()
        if self._beating:
            self._beating.join(calls.timeout() / _BEATS_A_TIMEOUT)
        with contextlib.suppress(OSError):  # What is left expires.
            self.remove()


def _others(folder: storage.Place, own: Claim | None) -> Iterator[tuple[Claim, dict[str, Any]]]:
    for found in filter(None, (_CLAIM.fullmatch(file.name) for file in storage.children(folder))):
        claim = Claim(folder, found[1])
        if (own is None or claim.name != own.name) and (record := claim.read()) is not None:
            yield claim, record


def _wait_until_free(folder: storage.Place, job: str, own: Claim | None) -> None:
    """Refuse a folder that is in use. A process with no claim of its `own` is a further one of `job`."""
    watched: dict[str, tuple[Any, float]] = {}
    has_told = False
    while True:
        is_free, looked_at = True, time.monotonic()
        for claim, record in _others(folder, own):
            is_granted = record.get("is_granted")
            if own is None and (not is_granted or record["job"] == job):
                continue
            first_beat, since = watched.setdefault(claim.name, (record.get("beat"), time.monotonic()))
            if record.get("machine") and record["machine"] == _machine():
                is_alive = _process(record["pid"]) == record["started"]
            elif record.get("beat") != first_beat:
                is_alive = True
            elif looked_at - since > record.get("seconds", calls.timeout()):
                is_alive = False
            else:
                if own and not has_told and looked_at - since > calls.timeout() / 3:
                    log.info(f"Waiting to see whether the job on {record.get('host')} still uses {folder}.")
                    has_told = True
                is_free = False
                continue
            if not is_alive:
                if own:
                    claim.remove()
            # Of two that start at once, the one with the lower name goes on.
            elif is_granted or (own and claim.name < own.name):
                raise DDPXError(
                    f"{folder} is in use by another job: process {record.get('pid')} on "
                    f"{record.get('host')}. Stop that one, or choose another run_dir."
                )
            else:
                is_free = False
        if is_free:
            return
        time.sleep(calls.timeout() / 60)


@contextlib.contextmanager
def held(folder: storage.Place, job: str = "") -> Iterator[Claim]:
    """Claim the folder, as a job's first process. One that cannot be written fails here, before training."""
    claim = Claim(folder)
    try:
        with os_errors_as(f"Cannot write to run_dir={folder}"):
            if isinstance(folder, Path):
                folder.mkdir(parents=True, exist_ok=True)
            claim.write(job, is_granted=False)
            claim.keep_alive()
            _wait_until_free(folder, job, claim)
            claim.write(job, is_granted=True)
        yield claim
    finally:
        claim.release()


def join(folder: storage.Place, job: str) -> None:
    """Check the folder as a further process of the job, which may start before the first."""
    with os_errors_as(f"Cannot write to run_dir={folder}"):
        _wait_until_free(folder, job, None)
        storage.write(probe := folder / f".probe-{uuid.uuid4().hex}", b"")
        probe.unlink()


def as_environment(claims: list[Claim]) -> dict[str, str]:
    """The variable for `inherited`, in the program that this process becomes."""
    return {_HELD: json.dumps([(str(each.folder), each.name) for each in claims])}


@contextlib.contextmanager
def inherited() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for folder, name in json.loads(os.environ.pop(_HELD, "[]")):
            (claim := Claim(storage.at(folder), name)).keep_alive()
            stack.callback(claim.release)
        yield
