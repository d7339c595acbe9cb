"""Two hosts for real: network namespaces joined by a veth pair."""

import ctypes
import os
import shutil
import subprocess

import pytest
import torch
import torch.distributed as dist

import ddpx
from ddpx.membership.identity import free_port
from tests.collectives.test_faults import assert_errors
from tests.harness import assert_close, init, run_processes, run_ranks, show
from tests.lightning.modules import ZERO_REPLAYED, Classifier, loader, trainer

CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000
ADDRESSES = ["10.213.0.1", "10.213.0.2"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30, capture_output=True)


@pytest.fixture
def hosts():
    assert shutil.which("ip") or os.geteuid() != 0, "install iproute2"
    names = [f"ddpx-{os.getpid()}-{index}" for index in range(2)]
    try:
        ip("netns", "add", names[0])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("no right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False, timeout=30)


def on_host(rank, hosts, function):
    """Move to a host of our own, with a disk of its own and Debian's habit of naming itself 127.0.1.1."""
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{hosts[rank]}") as namespace:
        assert libc.setns(namespace.fileno(), CLONE_NEWNET) == 0 == libc.unshare(CLONE_NEWNS)
    os.mkdir(f"disk{rank}")
    os.chdir(f"disk{rank}")
    with open("hosts", "w") as names:
        names.write(f"127.0.0.1 localhost\n{ADDRESSES[0] if rank else '127.0.1.1'} first-host\n")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", "hosts", "/etc/hosts"], check=True)
    return function(rank, hosts)


def run_on(hosts, function, rank_variable, address):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": address, "MASTER_PORT": "29500"}
    return run_processes(on_host, [shared | {rank_variable: str(rank)} for rank in range(2)], hosts, function)


def reduce_then_lose_the_link(rank, hosts):
    values = torch.tensor(rank + 1.0).to(ddpx.init())
    step = ddpx.compile(lambda values: (dist.all_reduce(values), values)[1])
    dist.all_reduce(values)
    print("outside", values.item(), "inside", step(values).item())
    dist.barrier()
    ddpx.init(timeout=4)
    if rank == 1:
        ip("link", "set", "wire", "down")
    else:
        subprocess.run(
            f"until ip -n {hosts[1]} link show wire | grep -q DOWN; do sleep 0.1; done",
            shell=True,
            check=True,
        )
    step(values).item()


def test_two_hosts_reduce_and_notice_a_dropped_link(hosts):
    outcomes = run_on(hosts, reduce_then_lose_the_link, "RANK", "first-host")
    for rank, outcome in enumerate(outcomes):
        assert "outside 3.0 inside 6.0" in outcome.output, show(outcomes)
        assert_errors(outcomes, [rank], f"all_reduce.*no sign of life from rank {1 - rank}")


def fit_and_resume(rank, hosts):
    whole, resumed = Classifier(), Classifier()
    trainer(ZERO_REPLAYED, 1, num_nodes=2, max_steps=8).fit(whole, loader(96))
    first = trainer(ZERO_REPLAYED, 1, num_nodes=2, max_steps=4)
    first.fit(Classifier(), loader(96))
    first.save_checkpoint("step4.ckpt")
    assert os.path.exists("step4.ckpt") == (rank == 0)
    trainer(ZERO_REPLAYED, 1, num_nodes=2, max_steps=8).fit(resumed, loader(96), ckpt_path="step4.ckpt")
    assert_close(resumed.state_dict(), whole.state_dict(), 0)
    return whole.state_dict()


def fit_alone(rank):
    trainer("ddp", 2, max_steps=8).fit(module := Classifier(), loader(96))
    return module.state_dict()


@pytest.mark.eager
def test_lightning_trains_on_two_nodes_that_share_no_disk(hosts):
    outcomes = run_on(hosts, fit_and_resume, "NODE_RANK", ADDRESSES[0])
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], show(outcomes)
    expected, _ = run_ranks(fit_alone, 2, join=False)
    assert_close([outcome.result for outcome in outcomes], [expected] * 2)


def reduce(rank):
    dist.all_reduce(values := torch.tensor(rank + 1.0).to(init()))
    return values.item()


@pytest.mark.eager
def test_tasks_of_srun_find_one_another():
    slurm = {"SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_TASKS_PER_NODE": "2"}
    slurm["MASTER_PORT"] = str(free_port())
    outcomes = run_processes(reduce, [slurm | {"SLURM_PROCID": n, "SLURM_LOCALID": n} for n in "01"])
    assert [outcome.result for outcome in outcomes] == [3, 3], show(outcomes)
