"""Run a job in processes of its own, so that each gets a fresh runtime and none outlives the command."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

from ddpx.cli.folder.run_folder import RunFolder
from ddpx.errors import DDPXError
from ddpx.membership import identity
from ddpx.storage import secrets

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_OBEY_CTRL_C = 10


class Stopped(BaseException):
    """A signal ended the job. Not an Exception, which Hydra would take for one failed job of a sweep."""

    def __init__(self, number: int) -> None:
        self.number = number


class Failed(BaseException):
    """The one job was refused or failed. Hydra would put a line of its own before an Exception."""


def exit_status(command: Callable[[], object]) -> int:
    """Run a command, and print why if it fails."""
    try:
        command()
    except (DDPXError, Failed, OSError) as error:
        print(secrets.scrubbed(f"error: {error}"), file=sys.stderr)
        return 1
    except Stopped as stop:
        return 128 + stop.number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _job(
    folder: RunFolder, code: str | None, variables: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    environment = {**os.environ, **variables}
    if code:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [code, os.environ.get("PYTHONPATH")]))
    return [sys.executable, "-m", "ddpx.cli.job.rank", str(folder.path)], environment


def failure(folder: RunFolder, status: int) -> DDPXError:
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return DDPXError(folder.read_error() or f"The job {ending}.")


def become_job(folder: RunFolder, code: str | None, variables: Mapping[str, str] = {}) -> NoReturn:
    """Turn this process, which torchrun or srun already watches, into one rank of the job."""
    command, environment = _job(folder, code, variables)
    sys.stdout.flush()
    os.execve(command[0], command, environment)


def run_job(folder: RunFolder, code: str | None, variables: Mapping[str, str] = {}) -> int:
    """Run the job and return its exit status. `code` is a folder to import the user's code from."""
    command, environment = _job(folder, code, variables)
    identity.hide_slurm_tasks(environment)
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)  # Only Linux has it.
    slurm_job = identity.slurm_job()

    def in_the_job() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if slurm_job:  # The requeue signal may reach every process, and this one answers for all.
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    job = subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=in_the_job)
    received: list[int] = []

    def signal_all(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, number)

    def forward(number: int, frame: object) -> None:
        received.append(number)
        if number != signal.SIGINT:
            job.terminate()  # Rank 0 tells the others.
        elif len(received) > 1:
            signal_all(signal.SIGKILL)
        else:
            signal_all(signal.SIGINT)
            signal.alarm(_SECONDS_TO_OBEY_CTRL_C)  # A compile cannot be interrupted.

    # A signal that is ignored, as under nohup, stays so.
    stopping = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *([signal.SIGUSR1] if slurm_job else [])]
    heeded = [number for number in stopping if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in heeded}
    previous[signal.SIGALRM] = signal.signal(signal.SIGALRM, lambda *_: signal_all(signal.SIGKILL))
    try:
        status = job.wait()
    finally:
        signal.alarm(0)
        signal_all(signal.SIGKILL)
        for number, handler in previous.items():
            signal.signal(number, handler)
    if slurm_job and signal.SIGUSR1 in received and status != 0:
        subprocess.run(["scontrol", "requeue", slurm_job])
    if received:
        raise Stopped(received[0])
    return status
