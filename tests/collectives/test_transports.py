"""One contract for both transports: gloo between processes, and XLA's own between two CPU devices."""

import copy
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_xla
import torch_xla.runtime as xr
from torch import nn

import ddpx
from ddpx.backends.xla import cpu_kernels
from ddpx.backends.xla.ops import corrections
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.transports.hlo import HloTransport
from ddpx.collectives import job
from ddpx.collectives.group import Group
from ddpx.optim import updates
from ddpx.parallel.reducer import Reducer
from ddpx.parallel.sharding import ShardingStrategy
from ddpx.parallel.zero import ZeroSharding
from ddpx.transport import Collective, Members
from tests.collectives import contract
from tests.harness import assert_close, run_processes, run_ranks, show

STEPS = 3
# Graphs run on the threads that launch them. Otherwise such a thread can take up the second device's launch
# and then wait, as it frees the first's, for a graph that itself waits for the second.
TWO_DEVICES = {
    "CPU_NUM_DEVICES": "2",
    "PJRT_CPU_ASYNC_CLIENT": "0",
    "XLA_THREAD_POOL_SIZE": "4",
    "PJRT_NPROC": "8",
}


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    return model, torch.randn(STEPS, 2, 4, 5)


class Collectives:
    steps = 1

    def __init__(self, group):
        self.group = group
        self.inputs = lazy.upload([contract.values(case, group.rank, 2) for case in contract.CASES])
        (self.rank,) = lazy.upload([torch.tensor(float(group.rank))])

    def step(self, number):
        group = self.group
        self.results = {
            case: contract.call(case, group, tensor)
            for case, tensor in zip(contract.CASES, self.inputs, strict=True)
        }
        self.results["scalar"] = group.all_reduce(self.rank, "avg")
        self.results["reversed"] = group.subgroup([[1, 0]]).all_gather(self.rank)

    def read(self):
        return {case: result.cpu() for case, result in self.results.items()}


class Bucketed:
    steps, is_sharded = STEPS, False

    def __init__(self, group):
        model, batches = network()
        self.model = copy.deepcopy(model).to(lazy.device())
        self.batches = lazy.upload(batches[:, group.rank].unbind())
        sharding = ShardingStrategy(self.model, group, bucket_cap_mb=1e-4)
        self.sharding = ZeroSharding(sharding, None) if self.is_sharded else sharding
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01, eps=1e-3)
        updates.use_partition(self.optimizer, self.sharding, group.backend)

    def step(self, number):
        self.model(self.batches[number]).square().mean().backward()
        Reducer(self.sharding).reduce()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def read(self):
        averages = [each["exp_avg"] for each in self.optimizer.state.values()]
        state = sum(getattr(each, "shard", each).numel() for each in averages)
        return lazy.download(list(self.model.parameters())), len(self.sharding.plan), state


class BucketedWithZero(Bucketed):
    is_sharded = True


SCENARIOS = (Collectives, Bucketed, BucketedWithZero)


def over_gloo(rank):
    results = {}
    for scenario in SCENARIOS:
        running = scenario(job.current().world)
        for number in range(running.steps):
            with torch_xla.compile(name="step"):
                running.step(number)
        results[scenario] = running.read()
    return results


def launch_together():
    """A launch may block until its graph has run. The second starts once the first has its executable."""

    def launch(device):
        torch_xla._XLAC._xla_set_default_device(device)
        torch_xla.sync()

    def cache():
        return lazy.counter("CachedCompile"), xr.get_num_cached_compilation_graph()

    gc.collect()  # Live tensors are outputs: collected between the launches, they would change the graph.
    with ThreadPoolExecutor(2) as threads:
        before = cache()
        first = threads.submit(launch, "xla:0")
        while not first.done() and cache() == before:
            time.sleep(0.01)
        threads.submit(launch, "xla:1").result()
        first.result()


def over_xla(_, replica_ids):
    """Both ranks in turn. The devices meet only if they run the very same executable."""
    lazy.start()  # Before ddpx limits XLA's threads, of which each waiting device blocks one.
    ddpx.init("cpu")
    cpu_kernels.kernels.undo()

    def on_each_rank(function):
        results = []
        for rank, replica in enumerate(replica_ids):
            torch_xla._XLAC._xla_set_default_device(f"xla:{replica}")
            results.append(function(rank))
        return results

    members = Members((0, 1), ((0, 1),))
    groups = on_each_rank(
        lambda rank: Group(
            members,
            rank,
            job.current().backend,
            HloTransport(corrections.install(), replica_ids, rank),
            None,
        )
    )

    def run(scenario):
        running = on_each_rank(lambda rank: scenario(groups[rank]))
        on_each_rank(lambda _: torch_xla.sync(wait=True))
        for number in range(scenario.steps):
            # Both are traced before either is launched: a device that waits 10 s aborts the process.
            torch_xla._XLAC._set_current_graph_name("step")
            on_each_rank(lambda rank, number=number: running[rank].step(number))
            launch_together()
            torch_xla._XLAC._set_current_graph_name("")
            lazy.wait_for_device()
        return on_each_rank(lambda rank: running[rank].read())

    results = {scenario: run(scenario) for scenario in SCENARIOS}
    return [{scenario: results[scenario][rank] for scenario in SCENARIOS} for rank in range(2)]


@pytest.fixture(scope="module", params=["gloo", "xla", "xla permuted"])
def ranks(request):
    if request.param == "gloo":
        return run_ranks(over_gloo, 2)
    replica_ids = [0, 1] if request.param == "xla" else [1, 0]
    (outcome,) = run_processes(over_xla, [TWO_DEVICES], replica_ids)
    assert outcome.exit_code == 0, show([outcome])
    return outcome.result


@pytest.mark.parametrize("case", contract.CASES, ids=contract.case_id)
def test_a_collective_gives_the_exact_bits(ranks, case):
    for rank, results in enumerate(ranks):
        actual, expected = results[Collectives][case], contract.expected(case, rank, 2)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)
        is_number = expected == expected
        assert torch.equal(actual[is_number].view(torch.uint8), expected[is_number].view(torch.uint8))


def test_a_scalar_is_averaged_and_a_group_orders_its_data(ranks):
    for results in ranks:
        assert results[Collectives]["scalar"].tolist() == 0.5
        assert results[Collectives]["reversed"].tolist() == [1, 0]


@pytest.mark.parametrize(("scenario", "state_size"), [(Bucketed, 66), (BucketedWithZero, 35)])
def test_training_matches_one_eager_process(ranks, scenario, state_size):
    model, batches = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    for batch in batches:
        model(batch.flatten(0, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for results in ranks:
        parameters, buckets, state = results[scenario]
        assert_close(parameters, list(model.parameters()))
        assert buckets > 1 and state == state_size


def without_peers(_):
    ddpx.init("cpu")
    with pytest.raises(ddpx.DDPXError, match=r"XLA devices \[0, 0\]"):
        HloTransport(corrections.install(), [0, 0], 0)
    transport = HloTransport(corrections.install(), [2, 0, 3, 1], 0)
    partitions = [((0, 1), (2, 3)), ((0, 1, 2), (3,)), None]
    calls = [Collective("all_gather", "", Members((0, 1), partition), (2, 2)) for partition in partitions]
    (ones,) = lazy.upload([torch.ones(2)])
    carried = [transport.takes(call, ones, may_queue=True) for call in calls]
    transport.run(calls[0], ones)
    kept = transport.has_unlaunched(), " all-gather(" in lazy.graph_text([transport.state["token"]])
    lazy.discard_pending()
    return carried, kept


def test_xla_carries_even_partitions_and_keeps_a_call_whose_result_is_dropped():
    assert run_ranks(without_peers, 1, join=False) == [([True, False, False], (True, True))]
