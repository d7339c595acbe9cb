"""Python functions as nodes of a CPU graph, and the set-up of the process that runs them."""

import json
import os
import subprocess
import sys

import pytest
import torch

from ddpx.backends.xla.runtime.host_call import host_call


def copy_all(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    for source, target in zip(inputs, outputs, strict=True):
        target.copy_(source)


def test_every_type_and_shape_arrives_in_row_major_order() -> None:
    values = torch.arange(6).view(2, 3)
    types = [
        torch.float64,
        torch.float32,
        torch.bfloat16,
        torch.float16,
        torch.int64,
        torch.uint8,
        torch.bool,
    ]
    given = [values.to(dtype) for dtype in types] + [torch.tensor(2.5), torch.zeros(0, 3)]
    inputs = [tensor.to("xla").t() for tensor in given]
    outputs = host_call("copy", copy_all, inputs, [(tensor.shape, tensor.dtype) for tensor in inputs])
    for output, tensor in zip(outputs, given, strict=True):
        torch.testing.assert_close(output.cpu(), tensor.t(), rtol=0, atol=0)


def test_calls_that_differ_only_in_their_outputs_are_different_graphs() -> None:
    x = torch.tensor([3.0]).to("xla")
    for size in (2, 5):
        (output,) = host_call("copy", copy_all, [x], [((size,), torch.float32)])
        assert output.cpu().tolist() == [3.0] * size


def test_a_tensor_that_xla_holds_in_another_type_arrives_as_the_type_it_reports() -> None:
    x, ones = torch.randn(4, 3).bfloat16(), torch.ones(3)
    # torch_xla leaves this result in float32, and calls it bfloat16.
    arguments = [tensor.to("xla") for tensor in (x, ones, ones, ones, ones)]
    normalized = torch._native_batch_norm_legit(*arguments, False, 0.1, 1e-5)[0]
    (output,) = host_call("copy", copy_all, [normalized], [(x.shape, torch.bfloat16)])
    torch.testing.assert_close(output.cpu(), x, rtol=0, atol=2**-6)


PROCESS = """
import contextlib, json, os, resource, time, torch
from ddpx.host.threads import shared_cores
shared_cores.keep(len(os.sched_getaffinity(0)))
import threading
def hold_an_arena():
    bytes(10_000), time.sleep(180)
for _ in range(8):  # As the job's monitor and a progress bar would.
    threading.Thread(target=hold_an_arena, daemon=True).start()
import torch_xla
from ddpx.backends.xla.devices.cpu import client_settings
client_settings.keep(1)
from ddpx.backends.xla.runtime.host_call import host_call

def call(function, x, size=1):
    return host_call(function.__name__, function, [x], [((size,), torch.float32)])[0]

def threads(inputs, outputs):
    outputs[0].fill_(torch.get_num_threads())

def fail(inputs, outputs):
    raise ValueError("no such luck")

def slow(inputs, outputs):
    time.sleep(0.3)
    print("finished", flush=True)

x, seen, faults = torch.ones(1).to("xla"), {}, []
for _ in range(24):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    seen["threads"] = call(threads, call(threads, x, 20_000_000)).item()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
seen["faults"] = sorted(faults)[12]  # The heap takes up to eight runs to settle.
from ddpx.host import hardware, heap
hole, pin = bytearray(b"x") * 2**28, bytearray(2**28)
del hole
resident, larger = hardware.process_memory()["bytes_used"], torch.ones(2**29, dtype=torch.uint8)
heap.release_holes()
seen["released"] = resident + larger.nbytes - hardware.process_memory()["bytes_used"]
try:
    call(fail, x).item()
except RuntimeError as error:
    seen["error"] = str(error)
with contextlib.suppress(RuntimeError):  # torch_xla raises it again at the next use of the device.
    torch_xla.sync()
print(json.dumps(seen), flush=True)
pending = call(slow, x)
torch_xla.sync()
"""


@pytest.fixture(scope="module")
def process() -> subprocess.CompletedProcess[str]:
    unset = ("OMP_NUM_THREADS", "MALLOC_", "GLIBC_TUNABLES")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    command = [sys.executable, "-c", PROCESS]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)


def test_an_error_in_the_function_reaches_the_reader(process: subprocess.CompletedProcess[str]) -> None:
    assert "ValueError: no such luck" in json.loads(process.stdout.splitlines()[0])["error"]


def test_a_process_exits_with_a_call_in_flight(process: subprocess.CompletedProcess[str]) -> None:
    assert process.returncode == 0, process.stderr
    assert process.stdout.endswith("finished\n")


def test_the_function_runs_on_the_replicas_share_of_cores(process: subprocess.CompletedProcess[str]) -> None:
    assert json.loads(process.stdout.splitlines()[0])["threads"] == 1


def test_scratch_memory_is_not_faulted_in_at_every_run(process: subprocess.CompletedProcess[str]) -> None:
    pages = 80_000_000 // 4096
    assert json.loads(process.stdout.splitlines()[0])["faults"] < pages / 10


def test_a_hole_that_the_heap_has_outgrown_is_given_back(process: subprocess.CompletedProcess[str]) -> None:
    assert json.loads(process.stdout.splitlines()[0])["released"] > 2**27
