"""Run one contender on one workload, in fresh processes."""

import gc
import logging
import multiprocessing
import os
import socket
import time
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

_DEADLINE_SECONDS = 1800

# Forking from a server that has imported the stack, and started no runtime, saves seconds a run.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["benchmarks.contenders", "torchvision"])


@dataclass(frozen=True, kw_only=True)
class Run:
    workload: str
    contender: str
    replicas: int
    warm_up_steps: int
    steps: int


def _replica(run: Run, rank: int, port: int, pipe: Connection) -> None:
    import torch

    from benchmarks.contenders import CONTENDERS, Job, fit_ported
    from benchmarks.porting import CASES
    from benchmarks.probe import Probe
    from benchmarks.workloads import ALL, Batches

    # What torchrun would set.
    os.environ.update(
        TORCHELASTIC_RUN_ID="benchmark",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
        GROUP_RANK="0",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(run.replicas),
        LOCAL_WORLD_SIZE=str(run.replicas),
    )
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "ddpx"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(threads := max(1, len(os.sched_getaffinity(0)) // run.replicas))
    # Inductor writes the number of threads into its kernels, and its cache would serve them for another.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(__file__).parents[1] / f"outputs/inductor-{threads}")
    if run.workload in CASES:
        fit_ported(CASES[run.workload], run.contender, probe := Probe((0, 1), xla=run.contender != "ddp"))
        return pipe.send((probe.summary(0, 1), probe.losses))
    torch.manual_seed(0)
    workload, contender = ALL[run.workload], CONTENDERS[run.contender]
    # One batch more, so that what happens only at the end of an epoch is not timed.
    model, batches = workload.model(), Batches(workload, rank, run.steps + 1)
    # A forked process copies each page of the heap when it first writes to it. Get that over with.
    gc.collect()
    probe = Probe((0, run.warm_up_steps, run.steps), xla=contender.xla)
    contender.train(Job(workload=workload, model=model, batches=batches, replicas=run.replicas, probe=probe))
    return pipe.send((probe.summary(run.warm_up_steps, run.steps), probe.losses))


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def measure(run: Run) -> dict[str, Any]:
    """The worst replica's value of each measurement, and the first replica's losses."""
    port, processes, pipes = _free_port(), [], []
    for rank in range(run.replicas):
        ours, theirs = _PROCESSES.Pipe(duplex=False)
        processes.append(_PROCESSES.Process(target=_replica, args=(run, rank, port, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    results: dict[Any, Any] = {}
    deadline = time.monotonic() + _DEADLINE_SECONDS
    try:
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready: list[Any] = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise RuntimeError(f"{run} did not finish in {_DEADLINE_SECONDS} seconds.")
            results.update({pipe: pipe.recv() for pipe in ready})
    except EOFError:
        raise RuntimeError(f"A replica of {run} failed. Its error is above.") from None
    finally:
        for process in processes:
            process.join(5 if len(results) == run.replicas else 0)
            process.kill()
            process.join()
    summary, losses = results[pipes[0]]
    worst = {name: max(other[name] for other, _ in results.values()) for name in summary}
    return vars(run) | worst | {"losses": {str(step): loss for step, loss in losses.items()}}
