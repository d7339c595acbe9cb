"""Run contenders on a workload, each in fresh processes, and let them take turns."""

import contextlib
import gc
import logging
import math
import multiprocessing
import os
import socket
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from scipy import stats

from benchmarks.probe import Turn

Record = dict[str, Any]

WANTED_MARGIN = 0.05
_FEWEST_TURNS = 5
_SHORTEST_TURN_SECONDS = 1.0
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
    steps: int  # In the first turn.
    compile_cache: str = "none"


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
    os.environ["DDPX_CACHE_DIR"] = run.compile_cache
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "ddpx"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(threads := max(1, len(os.sched_getaffinity(0)) // run.replicas))
    # Inductor writes the number of threads into its kernels, and its cache would serve them for another.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(__file__).parents[1] / f"outputs/inductor-{threads}")
    if run.workload in CASES:
        return fit_ported(CASES[run.workload], run.contender, Probe(pipe, xla=run.contender != "ddp"))
    torch.manual_seed(0)
    workload, contender = ALL[run.workload], CONTENDERS[run.contender]
    model, batches = workload.model(), Batches(workload, rank)
    # A forked process copies each page of the heap when it first writes to it. Get that over with.
    gc.collect()
    probe = Probe(pipe, xla=contender.xla)
    return contender.train(
        Job(workload=workload, model=model, batches=batches, replicas=run.replicas, probe=probe)
    )


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class _Player:
    """A run's processes, which sleep between their turns."""

    def __init__(self, run: Run, ending: contextlib.ExitStack) -> None:
        self._run, self._pipes, port = run, [], _free_port()
        for rank in range(run.replicas):
            ours, theirs = _PROCESSES.Pipe()
            (process := _PROCESSES.Process(target=_replica, args=(run, rank, port, theirs))).start()
            ending.callback(process.join)
            ending.callback(process.kill)
            theirs.close()
            self._pipes.append(ours)
        self._turns = [self._reports()]
        if run.warm_up_steps:
            self._run_steps(run.warm_up_steps)
        self._untimed, self._steps = len(self._turns), run.steps

    def _reports(self) -> list[Turn]:
        reports: dict[Any, Turn] = {}
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while waiting := [pipe for pipe in self._pipes if pipe not in reports]:
            ready: list[Any] = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise RuntimeError(f"{self._run} did not finish a turn in {_DEADLINE_SECONDS} seconds.")
            try:
                reports.update({pipe: pipe.recv() for pipe in ready})
            except EOFError:
                raise RuntimeError(f"A replica of {self._run} failed. Its error is above.") from None
        return [reports[pipe] for pipe in self._pipes]

    def _run_steps(self, steps: int) -> float:
        for pipe in self._pipes:
            pipe.send(steps)
        self._turns.append(self._reports())
        return max(turn.seconds for turn in self._turns[-1])

    def take_turn(self) -> float:
        """Return the slowest replica's seconds a step. A turn that was too short to time well grows."""
        steps, seconds = self._steps, self._run_steps(self._steps)
        self._steps *= max(1, round(_SHORTEST_TURN_SECONDS / seconds))
        return seconds / steps

    def record(self) -> Record:
        """The worst replica's value of each measurement, and the first replica's losses."""
        summaries = [self._summary(turns) for turns in zip(*self._turns, strict=True)]
        worst = {name: max(summary[name] for summary in summaries) for name in summaries[0]}
        losses = {str(step): loss for step, loss in self._turns[-1][0].losses.items()}
        return vars(self._run) | worst | {"losses": losses}

    def _summary(self, turns: Sequence[Turn]) -> dict[str, float]:
        untimed, timed = turns[: self._untimed], turns[self._untimed :]
        host_seconds = [seconds for turn in timed for seconds in turn.host_seconds]
        return {
            "step_ms": 1000 * sum(turn.seconds for turn in timed) / len(host_seconds),
            "host_ms": 1000 * statistics.mean(host_seconds),
            "usual_host_ms": 1000 * statistics.median(host_seconds),
            "setup_s": turns[0].seconds,
            "warm_up_s": sum(turn.seconds for turn in untimed),
            "compiles": turns[-1].compiles,
            "peak_mb": turns[-1].peak_mb,
            "growth_percent": 100 * (turns[-1].memory_mb / untimed[-1].memory_mb - 1),
        }


def measure(run: Run) -> Record:
    with contextlib.ExitStack() as ending:
        (player := _Player(run, ending)).take_turn()
        return player.record()


def mean_and_margin(ratios: Sequence[float]) -> tuple[float, float]:
    """The geometric mean, and the share of it by which its 95% interval reaches upward."""
    logs = list(map(math.log, ratios))
    reach = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return math.exp(statistics.mean(logs)), math.expm1(reach)


def take_turns(own: Any, peer: Any, most_turns: int) -> Record:
    """Alternate, so that both meet the machine in the same state. `relative` is the peer's time over ours."""
    ratios = []
    for number in range(1, most_turns + 1):
        seconds = {player: player.take_turn() for player in ((own, peer) if number % 2 else (peer, own))}
        ratios.append(seconds[peer] / seconds[own])
        if number >= _FEWEST_TURNS and mean_and_margin(ratios)[1] <= WANTED_MARGIN:
            break
    return dict(zip(("relative", "margin"), mean_and_margin(ratios), strict=True), turns=len(ratios))


def compare(ours: Run, peers: Sequence[Run], most_turns: int) -> Iterator[Record | RuntimeError]:
    """Each peer takes turns with `ours`. One lives at a time, to spare memory."""
    with contextlib.ExitStack() as our_ending:
        (own := _Player(ours, our_ending)).take_turn()
        for run in peers:
            try:
                with contextlib.ExitStack() as ending:
                    ratio = take_turns(own, peer := _Player(run, ending), most_turns)
            except RuntimeError as error:
                yield error
            else:
                yield peer.record() | ratio
        yield own.record() | {"relative": 1.0, "margin": 0.0}
