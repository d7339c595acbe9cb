"""Real processes for tests, forked from a server that has imported torch but started nothing."""

import atexit
import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

import ddpx
from ddpx.host import hardware
from ddpx.membership.identity import on_this_host

ROOT = Path(__file__).parent.parent
# Files that the first release wrote.
FORMAT_1 = ROOT / "tests/format_1"
DEADLINE = 150
# That of the present test, here and in its processes. conftest.py sets it from the test's marks.
# "graphs" is the native back end, with a stand-in for CUDA graphs.
BACKEND = "xla"
needs_libtpu = pytest.mark.skipif(
    not hardware.has_libtpu(), reason="libtpu, the real TPU compiler, is not installed (the extra `tpu`)"
)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "ddpx",
        "lightning.pytorch",
        "ddpx.lightning.strategy",
        "ddpx.backends.native.backend",
        "ddpx.backends.xla.backend",
        "torchvision",
        "pytest",
    ]
)


@dataclass
class Outcome:
    exit_code: int | None
    output: str
    result: object = None
    error: str | None = None


def is_xla():
    return BACKEND == "xla"


def replays():
    return BACKEND != "eager"


def backend_name():
    return "native" if BACKEND == "graphs" else BACKEND


def init(timeout=60):
    return ddpx.init("cpu", timeout, backend=backend_name())


def compiled(step, **options):
    """`ddpx.compile`, with those options that this back end has."""
    if not is_xla():
        options.pop("strict", None)
    return ddpx.compile(step, **options if replays() else {})


def _main(folder, index, environment, join, function, args, backend):
    global BACKEND
    BACKEND = backend
    with open(folder / f"{index}.output", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.chdir(folder)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # What loader workers get in a user's process.
    faulthandler.enable()
    code = 0
    try:
        if backend == "graphs":
            from tests.native import cuda_stand_in

            cuda_stand_in.install()
        if join:
            init()
        result = {"result": function(index, *args)}
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        result, code = {"error": traceback.format_exc()}, 1
    (folder / f"{index}.result").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(code)


def run_processes(function, environments, *args, join=False, deadline=DEADLINE, wait_for=None):
    """Run `function(index, *args)` once in each environment, in a shared temporary folder.

    Processes that `wait_for` leaves out are killed once the others have ended.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _context.Process(target=_main, args=(folder, index, environment, join, function, args, BACKEND))
            for index, environment in enumerate(environments)
        ]
        awaited = [
            process for index, process in enumerate(processes) if wait_for is None or index in wait_for
        ]
        try:
            for process in processes:
                process.start()
            end = time.monotonic() + deadline
            for process in awaited:
                process.join(max(end - time.monotonic(), 0))
            is_late = any(process.is_alive() for process in awaited)
        finally:
            for process in processes:
                if process.is_alive():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGKILL)
                    process.join()
        outcomes = []
        for index, process in enumerate(processes):
            result = folder / f"{index}.result"
            fields = pickle.loads(result.read_bytes()) if result.exists() else {}
            outcomes.append(Outcome(process.exitcode, (folder / f"{index}.output").read_text(), **fields))
        assert not is_late, f"Not done in {deadline} s.\n{show(outcomes)}"
        return outcomes


def show(outcomes):
    return "\n".join(
        f"--- process {i}, exit code {o.exit_code}\n{o.output[-6000:]}" for i, o in enumerate(outcomes)
    )


def environments(world_size):
    """What torchrun would set for a job on this host."""
    return [place.as_environment() for place in on_this_host(world_size)]


def run_ranks(function, world_size, *args, join=True, deadline=DEADLINE):
    """Run `function(rank, *args)` on ranks that have called `ddpx.init()`, and return their results."""
    outcomes = run_processes(function, environments(world_size), *args, join=join, deadline=deadline)
    if any(outcome.exit_code != 0 for outcome in outcomes):
        raise AssertionError(show(outcomes))
    return [outcome.result for outcome in outcomes]


class Counts:
    """torch_xla's own counts of compiles and executions, since this object was made."""

    def __init__(self):
        self._start = self._now()

    @staticmethod
    def _now():
        if not is_xla():
            return 0, 0
        import torch_xla.core.xla_model as xm
        import torch_xla.debug.metrics as metrics

        xm.wait_device_ops()
        return metrics.counter_value("UncachedCompile") or 0, (metrics.metric_data("ExecuteTime") or [0])[0]

    @property
    def compiles(self):
        return self._now()[0] - self._start[0]

    @property
    def executions(self):
        return self._now()[1] - self._start[1]


def collective_calls(kind):
    """How many collectives of this kind have run among all ranks."""
    from ddpx.collectives import job

    current = job.current()
    current.backend.wait()
    return current.channel(current.world.ranks).calls[kind]


def assert_close(actual, expected, tolerance=1e-5):
    """Compare nested tensors, on whichever devices, to an absolute tolerance."""
    import torch

    from ddpx.nested import map_tensors

    actual, expected = map_tensors((actual, expected), lambda tensor: tensor.detach().cpu())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)


def assert_holds_every_key(written, sample):
    """What reads the JSON of an earlier release must find all of it in today's."""
    if isinstance(sample, dict):
        for key, value in sample.items():
            assert_holds_every_key(written[key], value)
    elif isinstance(sample, list) and sample:
        assert_holds_every_key(written[0], sample[0])
    else:
        assert type(written) is type(sample)
