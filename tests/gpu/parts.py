"""The suite's checks, for each back end: their names, processes, shares of the card and time limits."""

import contextlib
import os
import random
import socket
from functools import partial
from pathlib import Path

from benchmarks.gpu.backends import BACKENDS
from benchmarks.gpu.pool import Task
from benchmarks.gpu.session import Part, checks_table, plain_verdict
from ddpx.membership.identity import RankInfo
from tests.gpu import contract, faults, recipes
from tests.gpu.training import Setup

CONTRACT = {
    "collectives": contract.collectives,
    "plain": contract.like_pytorch,
    "zero": partial(contract.like_pytorch, zero=True),
    "fsdp": partial(contract.like_pytorch, fsdp=True),
    "bf16": partial(contract.like_pytorch, precision="bf16-mixed"),
    "fsdp-bf16": partial(contract.like_pytorch, precision="bf16-mixed", fsdp=True),
    "fp16": partial(contract.like_pytorch, precision="16-mixed"),
    "resume": contract.resume,
    "preemption": contract.preemption,
}
FAULTS = {"dies": faults.rank_dies, "skips": faults.rank_skips}
_SECONDS = 100
# A rehearsal's few cores may be busy with other work.
_REHEARSAL_PATIENCE = 5
# Below those that the kernel hands out, one of which another job could take before rank 0 listens on it.
_ports = iter(random.Random().sample(range(20000, 32000), 2000))


def _free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


def _rank_environments(ranks):
    """NCCL refuses two ranks on one card, unless it takes them for two hosts. It then uses sockets."""
    if ranks == 1:
        return [{}]
    place = partial(RankInfo, world_size=ranks, local_world_size=ranks, port=_free_port())
    return [
        place(rank=rank, local_rank=rank).as_environment() | {"NCCL_HOSTID": f"ddpx-rank-{rank}"}
        for rank in range(ranks)
    ]


def _with_empty_cache(check, setup):
    os.environ["DDPX_CACHE_DIR"] = str(Path("cache").absolute())
    return check(setup)


class Checks:
    """`is_chosen` is asked about names such as `eager/two/zero`."""

    def __init__(self, host, is_chosen):
        self._host = host
        # The slowest compiles start first.
        backends = sorted(BACKENDS, key=lambda name: not BACKENDS[name].compiles)
        self.parts = [part for name in backends for part in self._of(name) if is_chosen(part.task.name)]

    def _of(self, backend):
        part = partial(self._part, backend)
        resnet = partial(recipes.train, recipe="resnet_tpu")
        yield part("recipe/resnet_tpu", resnet, gigabytes=10, seconds=2.5 * _SECONDS)
        yield part("recipe/digits", partial(recipes.train, recipe="digits"), seconds=1.5 * _SECONDS)
        if BACKENDS[backend].is_xla:
            yield part("one/cache", contract.compile_cache)
        of_replay = {"replay": contract.like_no_replay} if backend.startswith("native") else {}
        for word, ranks in {"one": 1, "two": 2}.items():
            for name, check in (CONTRACT | of_replay).items():
                yield part(f"{word}/{name}", check, ranks)
        for name, check in FAULTS.items():
            yield part(f"two/{name}", check, 2, judge=faults.judge)

    def _part(self, backend, name, check, ranks=1, gigabytes=2, seconds=_SECONDS, judge=plain_verdict):
        host = self._host
        task = Task(
            name=f"{backend}/{name}",
            function=partial(_with_empty_cache, check, Setup(backend, ranks, host.kind)),
            environments=[own | host.environment(gigabytes) for own in _rank_environments(ranks)],
            gigabytes=host.gigabytes(gigabytes, ranks),
            seconds=seconds * (_REHEARSAL_PATIENCE if host.is_rehearsal else 1),
        )
        return Part(task, judge, BACKENDS[backend].lacks)

    def review(self, rows):
        return [rows[part.task.name] for part in self.parts]

    def table(self, rows):
        return checks_table(rows, self._host)
