"""What each rank checks. Every result is compared with one computed by eager PyTorch on the host."""

import copy
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import ddpx
from ddpx import trace
from ddpx.collectives import job

_STEPS, _BATCH = 6, 8
# Float32 in another order of summation. Products in bfloat16 or TF32 miss it.
_TOLERANCE = 1e-5
AFTER_A_RESTART = "compile cache"
_SECONDS_ALONE = 1


class Mismatch(Exception):
    """The device gave a wrong answer. Unlike other errors, this leaves the ranks in step."""


def _values(rank: int) -> torch.Tensor:
    """A row for each rank, different on every rank, of numbers small enough to sum exactly."""
    size = job.current().world.size
    return (torch.arange(size * 3.0).view(size, 3) * 7 + rank * 3) % 31 - 8


def _expect(actual: torch.Tensor, expected: torch.Tensor) -> str:
    actual = actual.cpu()
    if actual.shape != expected.shape or actual.numpy().tobytes() != expected.numpy().tobytes():
        raise Mismatch(f"got {actual.flatten()[:4].tolist()}, not {expected.flatten()[:4].tolist()}")
    return "exact"


def _in_graph(function: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    backend = job.current().backend
    return ddpx.compile(lambda tensor: function(tensor), strict=backend.name == "xla")(
        tensor.to(backend.device)
    )


def _collective(name: str) -> str:
    world = job.current().world
    own, everyone = _values(world.rank), torch.stack([_values(rank) for rank in world.ranks])
    function, expected = {
        "all_reduce": (
            lambda tensor: torch.stack([world.all_reduce(tensor, op) for op in ("sum", "min", "max")]),
            torch.stack([everyone.sum(0), everyone.amin(0), everyone.amax(0)]),
        ),
        "all_gather": (world.all_gather, everyone),
        "reduce_scatter": (world.reduce_scatter, everyone.sum(0)[world.rank]),
        "all_to_all": (world.all_to_all, everyone[:, world.rank]),
    }[name]
    return _expect(_in_graph(function, own), expected)  # type: ignore[arg-type]


def _broadcast() -> str:
    world = job.current().world
    sent, source = torch.tensor([-torch.inf, -0.0, 1e-42, 1.5]), world.size - 1
    own = sent if world.rank == source else torch.full_like(sent, torch.nan)
    return _expect(_in_graph(lambda tensor: world.broadcast(tensor, source), own), sent)


def _subgroups() -> str:
    world = job.current().world
    parts = [list(world.ranks[::2]), list(world.ranks[1::2])] if world.size > 2 else [list(world.ranks)]
    # In reverse, to see that the order of a group is the order of its data.
    group = world.subgroup([part[::-1] for part in parts])
    expected = torch.stack([_values(rank) for rank in group.ranks])
    return _expect(_in_graph(group.all_gather, _values(world.rank)), expected)


def _host() -> str:
    world = job.current().world
    ranks = torch.tensor(world.gather_objects(world.rank))
    _expect(ranks, torch.arange(world.size))
    rows = ddpx.all_gather_uneven(torch.full((world.rank % 3,), world.rank).to(world.backend.device))
    return _expect(rows, ranks.repeat_interleave(ranks % 3))


def _train(replay: bool = False, zero: bool = False) -> str:
    world, backend = job.current().world, job.current().backend
    device = backend.device
    torch.manual_seed(0)
    eager = nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 4))
    model = ddpx.DistributedDataParallel(copy.deepcopy(eager).to(device), bucket_cap_mb=0.001)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (eager, model)]
    if zero:
        ddpx.shard_optimizer(optimizers[1], model)
    replays: list[None] = []

    def update(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
        (model(batch) - batch[:, :4]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def step(batch: torch.Tensor) -> None:
        trace.on_replay(lambda: replays.append(None))
        update(model, optimizers[1], batch)

    compiled = ddpx.compile(step, replay=replay)
    backend.submit()
    backend.wait()
    graphs = _graphs_built()
    for batch in torch.randn(_STEPS, world.size, _BATCH, 16):
        update(eager, optimizers[0], batch.flatten(0, 1))
        compiled(batch[world.rank].to(device))
    graphs = _graphs_built() - graphs
    pairs = zip(backend.read(list(model.parameters())), eager.parameters(), strict=True)
    error = float(torch.stack([(ours - theirs.detach()).abs().max() for ours, theirs in pairs]).max())
    detail = f"{error:.0e} from eager; {_STEPS} steps"
    detail += f", {len(replays)} replayed, {graphs} compiled" if backend.name != "eager" else ""
    # Replay runs the graph of the check before.
    expected = (0, 1) if replay else (int(backend.name == "xla"),)
    if not error <= _TOLERANCE or graphs not in expected or (replay and not replays):
        raise Mismatch(detail)
    return detail


def _exact_gradients() -> str:
    """torch_xla's own leave convolutions' gradients and `einsum` in bfloat16 or TF32."""
    device = job.current().backend.device
    torch.manual_seed(0)
    given = torch.randn(8, 64, 12, 12), torch.randn(64, 64, 3, 3), torch.randn(64, 64)

    def gradients(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, kernel, matrix = leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = torch.einsum("bchw,oc->bohw", nn.functional.conv2d(x, kernel), matrix)
        return torch.autograd.grad(output.square().sum(), leaves)

    found = ddpx.compile(gradients)(*(tensor.to(device) for tensor in given))
    pairs = zip(found, gradients(*(tensor.double() for tensor in given)), strict=True)
    error = float(torch.stack([(ours.cpu() - exact).norm() / exact.norm() for ours, exact in pairs]).max())
    if not error <= _TOLERANCE:
        raise Mismatch(f"{error:.0e} from float64")
    return f"{error:.0e} from float64"


def _on_one_rank() -> str:
    """As an uneven last batch does. The compile must not wait for the other ranks."""
    world = job.current().world
    if world.rank == 0:
        matrix = torch.eye(257)
        _expect(_in_graph(lambda tensor: tensor @ tensor, matrix), matrix)
    return "exact"


def _places() -> str:
    here, world = job.current().rank_info, job.current().world
    hosts = world.gather_objects((here.rank // here.local_world_size, here.local_rank))
    if len(set(hosts)) != world.size:
        raise Mismatch(f"the ranks' hosts and places are {hosts}")
    return f"{world.size} x {job.current().backend.kind.upper()} on {hosts[-1][0] + 1} host(s)"


def _loads_its_graph() -> str:
    detail, counts = _train(), job.current().backend.statistics()
    if counts.compiles or not counts.compile_cache_hits:
        raise Mismatch(f"{counts.compiles} compiled again, {counts.compile_cache_hits} loaded")
    return f"new processes compiled nothing; {detail.partition(';')[0]}"


def _graphs_built() -> int:
    counts = job.current().backend.statistics()
    return counts.compiles + counts.compile_cache_hits


_COLLECTIVES: dict[str, Callable[[], str]] = {
    "start": _places,
    **{
        name: functools.partial(_collective, name)
        for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    },
    "broadcast": _broadcast,
    "sub-groups": _subgroups,
    "host collectives": _host,
}


def checks(backend: str) -> dict[str, Callable[[], str]]:
    training: dict[str, Any] = {"one compile" if backend == "xla" else "training": _train}
    if backend != "eager":
        training["replay"] = functools.partial(_train, replay=True)
    if backend == "xla":
        training |= {"exact float32": _exact_gradients, "a graph on one rank": _on_one_rank}
    restarted = {AFTER_A_RESTART: _loads_its_graph} if backend == "xla" else {}
    return {**_COLLECTIVES, **training, "ZeRO": functools.partial(_train, zero=True), **restarted}


def run(rank: int, folder: Path, names: list[str]) -> None:
    """Each verdict is written at once, so that it outlives a crash in a later check."""
    world = job.current().world
    for name in names:
        try:
            own = True, checks(world.backend.name)[name]()
        except Mismatch as mismatch:
            own = False, f"rank {rank}: {mismatch}"
        verdicts = world.gather_objects(own, f"checking {name}")
        if job.current().rank_info.local_rank == 0:
            with (folder / "verdicts").open("a") as file:
                print(json.dumps([name, *min(verdicts, key=lambda verdict: verdict[0])]), file=file)
    if rank == 0:
        time.sleep(_SECONDS_ALONE)  # The job must end well though its ranks end apart.
