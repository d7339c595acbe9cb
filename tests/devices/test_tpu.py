import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr
from torch_xla._internal import tpu as upstream

import ddpx
from ddpx.backends.xla.devices import tpu
from ddpx.backends.xla.ops import native_ops
from ddpx.backends.xla.planning import compiler
from ddpx.backends.xla.runtime import lazy
from ddpx.collectives import job
from ddpx.host import hardware
from ddpx.membership.identity import RankInfo, free_port
from ddpx.parallel.sharding import ShardingStrategy
from ddpx.parallel.zero import ZeroSharding
from tests.devices import fakes
from tests.harness import assert_close, environments, run_processes, run_ranks, show

# Two hosts of two chips. Both addresses are this machine's.
POD = {
    "TPU_HOST_BOUNDS": "1,2,1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,1,1",
    "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2",
}
REPLICA_IDS = [2, 0, 3, 1]


@pytest.fixture
def chips(monkeypatch, tmp_path):
    tpu.pod.cache_clear()
    monkeypatch.setenv("TPU_LIBRARY_PATH", "never-loaded.so")
    yield lambda *arguments, **model: fakes.tpu_chips(
        *arguments, **model, set_attribute=monkeypatch.setattr, folder=tmp_path
    )
    tpu.pod.cache_clear()


@pytest.mark.parametrize("accelerator", ["tpu", "auto"])
def test_a_trainer_takes_every_chip_and_the_precision_asked_for(chips, accelerator):
    chips(4)
    trainer = fakes.trainer(strategy="ddpx", accelerator=accelerator, precision="bf16-mixed")
    assert (trainer.accelerator.kind, trainer.num_devices, trainer.precision) == ("tpu", 4, "bf16-mixed")


@pytest.mark.parametrize(("model", "name"), [(fakes.V3, "v2 or v3"), (fakes.TPU7X, "TPU7x")])
def test_chips_with_two_devices_are_refused_by_name(chips, model, name):
    chips(4, model=model)
    with pytest.raises(ddpx.DDPXError, match=name):
        fakes.trainer(strategy="ddpx")


def test_a_tpu_without_libtpu_names_the_extra(chips, monkeypatch):
    chips(4)
    monkeypatch.delenv("TPU_LIBRARY_PATH")
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(ddpx.DDPXError, match=r"not its XLA plugin.*\[tpu\]"):
        fakes.trainer(strategy="ddpx", accelerator="tpu")


def test_ddpx_knows_the_chips_and_the_compiler_flags_that_torch_xla_does(monkeypatch):
    assert set(upstream._TPU_PCI_DEVICE_IDS) == hardware._TPU_MODELS
    for generation, version in (("v4", 4), ("v5e", 5), ("v5", 5), ("v6e", 6)):
        monkeypatch.setenv("LIBTPU_INIT_ARGS", "")
        monkeypatch.setattr(upstream, "version", lambda version=version: version)
        torch_xla._setup_libtpu_flags()
        assert set(os.environ["LIBTPU_INIT_ARGS"].split()) == set(compiler.tpu_flags(generation))


def test_a_job_takes_one_chip_or_the_whole_slice(chips, monkeypatch):
    chips(4)
    for name, value in (POD | {"TPU_WORKER_ID": "1"}).items():
        monkeypatch.setenv(name, value)
    by_torchrun = RankInfo(rank=1, world_size=8, local_rank=1, local_world_size=4, port=9)
    assert tpu.Tpu().locate(by_torchrun) == by_torchrun
    assert tpu.Tpu().locate(RankInfo()) == RankInfo()
    for size, local in ((2, 2), (12, 4)):
        with pytest.raises(ddpx.DDPXError, match="4 chips on each of 2 host"):
            tpu.Tpu().locate(RankInfo(world_size=size, local_world_size=local, port=9))


def test_a_slice_that_is_not_described_names_what_is_missing(chips, monkeypatch):
    chips(4)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", POD["TPU_WORKER_HOSTNAMES"])
    monkeypatch.delenv("TPU_WORKER_ID", raising=False)
    with pytest.raises(ddpx.DDPXError, match="TPU_WORKER_ID"):
        tpu.Tpu().locate(RankInfo(world_size=4, local_world_size=4, port=9))


def train_on_one_chip(_):
    fakes.use_tpu_stand_in()
    weights, _ = fakes.fit(strategy="ddpx", accelerator="tpu")
    _, dtypes = fakes.fit(strategy="ddpx", accelerator="auto", precision="bf16-mixed")
    client = torch_xla._XLAC._xla_get_all_runtime_devices(), torch_xla._XLAC._xla_get_mat_mul_precision()
    return weights, fakes.fit(accelerator="cpu")[0], dtypes, client


def test_a_trainer_trains_through_torch_xlas_tpu_client():
    ((weights, eager, dtypes, client),) = run_ranks(train_on_one_chip, 1, join=False)
    assert_close(weights, eager)
    assert (dtypes, client) == ({torch.bfloat16}, (["TPU:0"], "highest"))


class Seen(Exception):
    pass


class Onlooker(fakes.Regression):
    def on_train_start(self):
        world, sampler = job.current().world, self.trainer.train_dataloader.sampler
        own = lazy.upload([torch.ones(1)])[0]
        graph = lazy.graph_text(
            [world.queued().all_gather(own), world.subgroup([[0, 1], [2, 3]]).queued().all_gather(own)]
        )
        lazy.discard_pending()
        shard = ZeroSharding(ShardingStrategy(torch.nn.Module(), world, 25), None).shard_of(torch.arange(4))
        self.seen = {
            "ranks": {self.global_rank, sampler.rank, dist.get_rank(), xr.global_ordinal(), int(shard)},
            "sizes": {self.trainer.world_size, sampler.num_replicas, dist.get_world_size(), xr.world_size()},
            "hosts": (self.trainer.node_rank, self.trainer.num_nodes),
            "gathered": self.all_gather(torch.tensor(self.global_rank)).tolist(),
            "groups": [groups in graph for groups in ("{{2,0,3,1}}", "{{2,0},{3,1}}")],
            "topology": [
                os.environ[n] for n in ("CLOUD_TPU_TASK_ID", "TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS")
            ],
            "addresses": len(os.environ["TPU_PROCESS_ADDRESSES"].split(",")),
        }
        world.barrier()
        raise Seen


def join_a_pod(index):
    """torch_xla's topology set-up is real. libtpu's client, which would number the chips, is not."""
    fakes.tpu_chips(2)
    os.environ.update(XDG_CACHE_HOME=os.getcwd(), DDPX_CACHE_DIR="", TPU_LIBRARY_PATH="never-loaded.so")
    lazy.start = lambda: xr.set_device_type("CPU")
    native_ops.device_counts, native_ops.replica_id = lambda: (1, 4), lambda: REPLICA_IDS[index]
    job.Job.fail = lambda *_: None
    module = Onlooker()
    with pytest.raises(Seen):
        fakes.trainer(strategy=ddpx.DDPXStrategy(zero=True, zero_group_size=4), accelerator="tpu").fit(module)
    return module.seen


def test_hosts_launched_apart_form_a_pod_with_one_rank_order_though_xla_has_another():
    # As on Kaggle, where they describe one process for the whole host.
    presets = {"CLOUD_TPU_TASK_ID": "0", "TPU_PROCESS_ADDRESSES": "local", "TPU_VISIBLE_CHIPS": "0,1"}
    shared = POD | presets | {"DDPX_POD_PORT": str(free_port())}
    hosts = [own | shared | {"TPU_WORKER_ID": str(host)} for host in range(2) for own in environments(2)]
    outcomes = run_processes(join_a_pod, hosts)
    for rank, outcome in enumerate(outcomes):
        assert outcome.result == {
            "ranks": {rank},
            "sizes": {4},
            "hosts": (rank // 2, 2),
            "gathered": [0, 1, 2, 3],
            "groups": [True, True],
            "topology": [str(rank), str(rank % 2), "2,2,1"],
            "addresses": 4,
        }, show(outcomes)
