"""Whatever goes wrong with one rank, the others end with an error that names it."""

import os
import re
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from traceback import extract_stack

import pytest
import torch
import torch.distributed as dist

import ddpx
from ddpx.collectives import job
from ddpx.membership import identity
from tests.harness import environments, init, run_processes, show

SHORT, LONG = 4, 600  # With the long timeout, only an error that comes at once beats the deadline.


def misbehave(fault, values):
    if fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    if fault == "raises":
        raise ValueError("a bad sample")
    if fault == "sleeps":
        time.sleep(LONG)
    if fault == "skips":
        dist.barrier()
    if fault == "other call":
        dist.broadcast(values, 0)
    if fault == "other shape":
        dist.all_reduce(values[:1])


def reduce_twice(rank, culprit, fault, timeout, is_compiled):
    device = init()

    def step(values):
        dist.all_reduce(values)
        return values

    run = ddpx.compile(step) if is_compiled else step
    assert run(torch.ones(2).to(device)).tolist() == [3, 3]
    init(timeout)
    if rank == culprit:
        return misbehave(fault, torch.ones(2).to(device))
    return run(torch.ones(2).to(device)).tolist()


def assert_errors(outcomes, ranks, pattern):
    for rank in ranks:
        assert outcomes[rank].exit_code == 1, show(outcomes)
        assert re.search(f"(?s)ddpx.errors.DDPXError: .*{pattern}", outcomes[rank].error or ""), show(
            outcomes
        )


@pytest.mark.parametrize(
    ("culprit", "fault", "timeout", "is_compiled", "cause"),
    [
        (2, "SIGKILL", LONG, True, "rank 2 died"),
        (0, "SIGKILL", LONG, False, "rank 0 died"),
        (1, "SIGSTOP", SHORT, True, "no sign of life from rank 1"),
        (0, "SIGSTOP", SHORT, False, "no sign of life from rank 0"),
        (1, "raises", LONG, True, "rank 1 raised.*in misbehave.*ValueError: a bad sample"),
        (2, "sleeps", SHORT, True, "rank 2 had not called it"),
        (1, "skips", LONG, True, "ranks 0, 2: all_reduce.*rank 1: barrier"),
        (1, "other call", LONG, False, "ranks 0, 2: all_reduce.*rank 1: broadcast"),
        (2, "other shape", LONG, True, r"ranks 0, 1: .* \(2,\).*rank 2: .* \(1,\)"),
        (0, "runs out", LONG, True, "rank 0 has exited without calling it"),
        (2, "runs out", LONG, False, "rank 2 has exited without calling it"),
    ],
)
@pytest.mark.contract
def test_a_faulty_rank_is_named(culprit, fault, timeout, is_compiled, cause):
    others = [rank for rank in range(3) if rank != culprit]
    outcomes = run_processes(
        reduce_twice, environments(3), culprit, fault, timeout, is_compiled, deadline=90, wait_for=others
    )
    assert_errors(outcomes, others, rf"all_reduce\(sum\) of float32 \(2,\).*{cause}")


def wrap_a_model(rank):
    ddpx.DistributedDataParallel(torch.nn.Linear(2, 2 + rank).to(init()))


@pytest.mark.eager
def test_different_models_are_named():
    outcomes = run_processes(wrap_a_model, environments(2), deadline=90)
    assert_errors(outcomes, [0, 1], r"rank 0: weight: float32 \(2, 2\).*rank 1: weight: float32 \(3, 2\)")


def compile_slowly(rank):
    from ddpx.backends.xla.runtime import lazy

    device, timeout = ddpx.init("cpu", timeout=60), 1.5

    def step(values, layers):
        for layer in range(layers * rank):
            values = (values @ values / (layer + 2)).sin().cumsum(0)
        dist.all_reduce(total := values.new_ones(()))
        dist.barrier()  # From here on, only the compile keeps rank 1 away.
        ddpx.init("cpu", timeout=timeout)
        return total, values

    # However fast the machine, the graph grows until its compile has well outlasted the timeout.
    for layers in (200, 400, 800, 1600, 3200):
        before, seconds = lazy.compile_seconds(), [None, None]
        total, _ = ddpx.compile(step)(torch.ones(8, 8).to(device), layers)
        assert total.item() == 2
        ddpx.init("cpu", timeout=60)
        dist.all_gather_object(seconds, lazy.compile_seconds() - before)
        if seconds[1] - seconds[0] > 1.5 * timeout:
            return
    raise AssertionError("No compile outlasted the timeout, so nothing was tested.")


def test_a_slow_compile_on_one_rank_is_no_fault():
    outcomes = run_processes(compile_slowly, environments(2), deadline=200)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], show(outcomes)


def stuck_in_the_device(rank, event):
    """A graph that never ends stands for XLA's own collectives and its compiler: neither can be left."""
    from ddpx.backends.xla.runtime.host_call import host_call

    device, job._STUCK_SECONDS = ddpx.init("cpu", timeout=60), 1
    if rank == 1:
        return misbehave(event, None)
    job.current().world.transport.waits_unseen = True
    ddpx.init("cpu", timeout=2 if event == "sleeps" else LONG)

    def never_end(inputs, outputs):
        if event == "Ctrl-C":
            main = threading.main_thread().ident
            while "wait_for_device" not in [each.name for each in extract_stack(sys._current_frames()[main])]:
                time.sleep(0.05)
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(LONG)

    host_call("never_end", never_end, [torch.ones(1).to(device)], [((1,), torch.float32)])[0].item()


@pytest.mark.parametrize(
    ("event", "world_size", "message"),
    [
        ("SIGKILL", 2, "Rank 0 gave up waiting for its device: .*rank 1"),
        ("sleeps", 2, "collectives in rank 0's step did not finish in 2 s"),
        ("Ctrl-C", 1, "interrupted while compiling or waiting for the device"),
    ],
)
def test_a_rank_that_is_stuck_inside_xla_ends(event, world_size, message):
    outcomes = run_processes(stuck_in_the_device, environments(world_size), event, wait_for=[0], deadline=60)
    assert outcomes[0].exit_code == 1 and re.search(message, outcomes[0].output), show(outcomes)


def join(rank, timeout):
    init(timeout)


@pytest.mark.parametrize(
    ("present", "cause"), [((0, 1), "rank 2 did not join"), ((1,), "rank 0 did not listen")]
)
@pytest.mark.eager
def test_a_rank_that_never_joins_is_named(present, cause):
    given = [environment for rank, environment in enumerate(environments(3)) if rank in present]
    assert_errors(run_processes(join, given, SHORT, deadline=90), range(len(present)), cause)


@pytest.mark.eager
def test_a_taken_port_is_named():
    given = environments(2)
    with socket.create_server(("127.0.0.1", int(given[0]["MASTER_PORT"]))):
        outcomes = run_processes(join, given, SHORT, deadline=90)
    assert_errors(outcomes, [0], f"MASTER_PORT={given[0]['MASTER_PORT']}: the port is taken")
    assert_errors(outcomes, [1], "another program has the port")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"WORLD_SIZE": "4"}, "rank 2 has WORLD_SIZE=4"), ({"RANK": "1"}, "two processes have RANK=1")],
)
@pytest.mark.eager
def test_ranks_that_contradict_one_another_are_named(change, cause):
    given = environments(3)
    given[2] |= change
    outcomes = run_processes(join, given[::2] if "WORLD_SIZE" in change else given, LONG, deadline=90)
    assert_errors(outcomes, range(len(outcomes)), cause)


COMPLETE = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1234"}


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        *((COMPLETE | {name: ""}, f"lacks {name}") for name in COMPLETE),
        (COMPLETE | {"RANK": "2"}, "RANK=2 is outside"),
        (COMPLETE | {"RANK": "one"}, "RANK='one' is not a whole number"),
        (COMPLETE | {"MASTER_PORT": "99999"}, "MASTER_PORT=99999"),
        (COMPLETE | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "1"}, "contradict"),
    ],
)
@pytest.mark.eager
def test_a_bad_environment_is_refused(monkeypatch, environment, cause):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(ddpx.DDPXError, match=cause):
        identity.from_environment()


@pytest.mark.eager
def test_slurms_variables_are_read(monkeypatch):
    slurm = {"PROCID": "4", "NTASKS": "5", "LOCALID": "0", "NODEID": "2", "JOB_ID": "70123"}
    slurm |= {"STEP_NODELIST": "gpu-[03-04,9],other", "STEP_TASKS_PER_NODE": "2(x2),1"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in slurm.items()})
    assert identity.from_environment() == identity.RankInfo(
        rank=4, world_size=5, address="gpu-03", port=15123
    )
    del os.environ["SLURM_STEP_NODELIST"]  # A batch script outside srun.
    assert identity.from_environment() == identity.RankInfo()


def wait_in_groups(rank):
    device = init()
    patient, hasty = (dist.new_group(timeout=timedelta(seconds=seconds)) for seconds in (LONG, 1))
    run = ddpx.compile(lambda values, group: (dist.all_reduce(values, group=group), values)[1])
    assert run(torch.ones(2).to(device), patient).tolist() == [2, 2]
    init(0.5)
    time.sleep(1.5 * rank)
    dist.barrier(patient)
    init(LONG)
    time.sleep(LONG * rank)
    run(torch.ones(2).to(device), hasty).tolist()


@pytest.mark.contract
def test_a_groups_timeout_replaces_the_jobs():
    outcomes = run_processes(wait_in_groups, environments(2), wait_for=[0])
    assert_errors(outcomes, [0], "all_reduce.*after 1 s, rank 1 had not called it")
