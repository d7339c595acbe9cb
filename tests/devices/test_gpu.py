import pytest
import torch
import torch_xla

import ddpx
from ddpx.host import hardware
from ddpx.xla import lazy
from tests.devices import fakes
from tests.harness import assert_close, environments, run_processes, run_ranks

needs_no_gpu = pytest.mark.skipif(hardware.gpus() > 0, reason="this host has a GPU")


def train_through_the_plugin(_):
    fakes.use_gpu_stand_in(1)
    weights, _ = fakes.fit(strategy="ddpx", accelerator="gpu")
    device, compiles = torch_xla._XLAC._xla_get_all_runtime_devices(), lazy.compiles()
    return weights, fakes.fit(accelerator="cpu")[0], device, compiles


def test_a_trainer_trains_through_the_plugin_path():
    ((weights, eager, devices, compiles),) = run_ranks(train_through_the_plugin, 1, join=False)
    assert_close(weights, eager)
    assert (devices, compiles) == (["GPU:0"], 1)


def start(_, gpus, is_real):
    fakes.gpus(gpus) if is_real else fakes.use_gpu_stand_in(gpus)
    with pytest.raises(ddpx.DDPXError) as raised:
        ddpx.init("gpu", timeout=60)
    return str(raised.value)


@needs_no_gpu
def test_two_ranks_meet_at_the_coordinator_and_the_real_plugin_finds_no_gpu():
    for outcome in run_processes(start, environments(2), 2, True):
        assert "No visible GPU devices" in str(outcome.result), outcome.output
        assert "nvidia-smi" in outcome.result


def test_a_client_that_does_not_span_the_job_is_refused():
    for outcome in run_processes(start, environments(2), 2, False):
        assert "one in each of 2 processes" in str(outcome.result), outcome.output


def start_late(_):
    fakes.gpus(1)
    torch.ones(1).to("xla")
    with pytest.raises(ddpx.DDPXError, match="already started"):
        ddpx.init("gpu")


def test_a_runtime_that_started_on_the_cpu_is_not_taken_for_a_gpu():
    run_ranks(start_late, 1, join=False)


@needs_no_gpu
def test_a_host_without_a_gpu_says_so():
    with pytest.raises(ddpx.DDPXError, match="this host has no GPU"):
        fakes.trainer(strategy="ddpx", accelerator="gpu")


@pytest.mark.parametrize(("visible", "count"), [(None, 3), ("2,0", 2), ("", 0), ("-1", 0), ("0,1,2,3", 3)])
def test_only_visible_gpus_count(monkeypatch, tmp_path, visible, count):
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.gpus() == count
