"""No wait for the device keeps the GIL from a graph that runs Python."""

import functools
import gc
import threading
import time

import pytest
import torch
import torch_xla

from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.host_call import host_call
from tests.harness import run_ranks

_xla = torch_xla._XLAC
_started = threading.Event()


def slowly(inputs, outputs):
    _started.set()
    time.sleep(0.3)
    gc.collect()
    outputs[0].copy_(inputs[0])


def in_flight(size):
    """A weight that a running graph updates, and the only holder of the buffer that it gave that graph."""
    _started.clear()
    weight = torch.ones(size).to("xla")
    holder = lazy.graph_inputs([weight])
    weight.add_(host_call("slowly", slowly, [weight], [(weight.shape, weight.dtype)])[0])
    torch_xla.sync()
    _started.wait(60)
    return weight, holder


def frees_a_donated_buffer(weight, holder):
    """As bringing a stale alias up to date does, after `weight.data.clamp_()`."""
    lazy.assign(holder[0], lazy.value_of(weight))


def leaves_it_to_the_collector(weight, holder):
    cycle = [holder.pop()]
    cycle.append(cycle)


def launches_behind_a_graph_that_holds_the_device(weight, holder):
    other = torch.ones(2).to("xla")
    graph = lazy.graph_hash([result := other * 3])
    _xla._xla_warm_up_cache([result], [])
    _xla._run_cached_graph(graph, lazy.graph_inputs([result]))


def frees_it_on_another_thread(weight, holder):
    (thread := threading.Thread(target=frees_a_donated_buffer, args=(weight, holder))).start()
    thread.join()


# With the size of the weight. XLA runs a small graph in the thread that has the device's lock.
WAITS = {
    frees_a_donated_buffer: 2**16,
    leaves_it_to_the_collector: 2**16,
    launches_behind_a_graph_that_holds_the_device: 1,
    frees_it_on_another_thread: 2**16,
}


def waits(rank):
    results = {}
    for wait, size in WAITS.items():
        print(wait.__name__, flush=True)
        weight, holder = in_flight(size)
        wait(weight, holder)
        results[wait] = weight.cpu().unique().tolist()
    return results


@functools.cache
def outcomes():
    return run_ranks(waits, 1, deadline=60)[0]


@pytest.mark.parametrize("wait", WAITS)
def test_a_graph_that_runs_python_ends_while_the_host(wait):
    assert outcomes()[wait] == [2.0]
