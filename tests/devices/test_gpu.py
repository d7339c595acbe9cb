import ctypes
import mmap
import os
import re
import threading
import time

import pytest
import torch
import torch_xla

import ddpx
from ddpx.backends import registry
from ddpx.backends.xla.devices import gpu
from ddpx.backends.xla.ops import native_ops
from ddpx.backends.xla.runtime import cuda_plugin, lazy, pjrt_table, pointers, stand_in
from ddpx.cli.config import compose, placement
from ddpx.cli.sweeps import device_leases
from ddpx.host import hardware
from ddpx.membership.identity import RankInfo, free_port
from tests.devices import fakes
from tests.harness import assert_close, environments, run_processes, run_ranks, show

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
def test_two_ranks_meet_and_the_real_plugin_finds_no_gpu():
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


def call_back(function, *fields):
    """As a plugin does, with None for the function that makes an error. Returns its code, and the fields."""
    made = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t)(
        lambda code, *_: code
    )
    given = [ctypes.addressof(made) if each is None else each for each in fields]
    given = [ctypes.cast(each, ctypes.c_void_p).value if isinstance(each, bytes) else each for each in given]
    words = (ctypes.c_size_t * 10)(80, 0, *given)
    return pjrt_table.Function(function)(ctypes.addressof(words)), words[2:]


def one_gpu_a_task(rank):
    fakes.use_gpu_stand_in(2)
    assert placement.place(compose.load(["device=gpu"])).trainer.devices == 2
    assert fakes.trainer(strategy="ddpx", accelerator="gpu").num_devices == 2
    native_ops.device_counts, native_ops.replica_id = lambda: (1, 2), lambda: rank
    callbacks = []

    def create_client(address):
        callbacks.extend(pjrt_table.fields(address, 8)[:])
        return original(address)

    original = pjrt_table.replace(stand_in.library(), pjrt_table.Entry.CREATE_CLIENT, create_client)
    ddpx.init("gpu", timeout=60)
    assert "--xla_gpu_shard_autotuning=false" in os.environ["XLA_FLAGS"]
    get, put, try_get = callbacks[2], callbacks[4], callbacks[7]
    assert call_back(try_get, b"absent", 6, None)[0] == 5
    assert call_back(put, b"id%d" % rank, 3, b"from\0%d" % rank, 6, None)[0] is None
    error, fields = call_back(get, b"id%d" % (1 - rank), 3, 1000, None)
    time.sleep(3 * (rank == 0))  # XLA's coordinator would abort a rank that outlives another.
    return error, ctypes.string_at(*fields[5:7])


def test_tasks_that_each_see_one_gpu_exchange_keys_and_end_apart():
    job = {
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_JOB_ID": "1",
    }
    job |= {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "0"}
    job |= {"SLURM_NTASKS_PER_NODE": "2"}
    job |= {"MASTER_PORT": str(free_port()), "DIST_SERVICE_HEARTBEAT_INTERVAL_IN_SEC": "1"}
    tasks = [
        job | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES"), rank) for rank in "01"
    ]
    outcomes = run_processes(one_gpu_a_task, tasks)
    results = [(each.exit_code, each.result) for each in outcomes]
    assert results == [(0, (None, b"from\x001")), (0, (None, b"from\x000"))], show(outcomes)


def test_a_sweeps_jobs_get_devices_of_their_own_or_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "gpus", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    later = []

    def third_job():
        with device_leases.leased(tmp_path, "gpu", 2) as own:
            later.append(own["CUDA_VISIBLE_DEVICES"])

    with device_leases.leased(tmp_path, "gpu", 1) as first:
        with device_leases.leased(tmp_path, "gpu", 2) as second:
            (waiting := threading.Thread(target=third_job)).start()
            waiting.join(0.5)
            assert not later
        waiting.join(30)
    assert [first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"], *later] == ["4", "5,7", "5,7"]


def test_a_gpu_with_no_nvidia_device_files_is_found_through_torch(monkeypatch, tmp_path):
    """As under WSL2 and ROCm."""
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [registry.choose("eager", each)[1] for each in ("auto", "gpu")] == ["gpu", "gpu"]
    assert hardware.own_gpu(1, 2, may_be_confined=False) == 1


@pytest.mark.parametrize(
    ("plugins", "runtimes", "version"),
    [([12], [12], 12), ([13], [13], 13), ([13], [], 13), ([12, 13], [13], 13), ([12, 13], [12, 13], 12)],
)
def test_the_plugin_is_the_one_whose_cuda_is_installed(monkeypatch, tmp_path, plugins, runtimes, version):
    folders = {12: ("cuda_runtime", "cuda_nvcc"), 13: ("cu13", "cu13")}
    files = [f"jax_plugins/xla_cuda{each}/xla_cuda_plugin.so" for each in plugins]
    files += [f"nvidia/{folders[each][0]}/lib/libcudart.so.{each}" for each in runtimes]
    files += [f"nvidia/{folders[each][1]}/nvvm/libdevice/libdevice.10.bc" for each in runtimes]
    for name in [*files, "nvidia/nccl/lib/libnccl.so.2"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    loaded = []
    monkeypatch.setattr(
        cuda_plugin, "_in_package", lambda name, pattern: sorted((tmp_path / name).glob(pattern))
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda path: loaded.append(os.path.basename(path)))
    cuda_plugin.load_nvidia_libraries()
    assert cuda_plugin.library().parent.name == f"xla_cuda{version}"
    assert loaded == [f"libcudart.so.{version}"] * bool(runtimes) + ["libnccl.so.2"]
    data = f"--xla_gpu_cuda_data_dir={tmp_path}/nvidia/{folders[version][1]}"
    assert (data in cuda_plugin.xla_flags().split()) == bool(runtimes)


@pytest.mark.parametrize(
    ("given", "share"), [("", 0.9), ("0.4", 0.4), ("40%", None), ("0", None), ("nan", None)]
)
def test_the_share_of_memory_is_the_users_to_set(monkeypatch, given, share):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", given)
    if share is None:
        with pytest.raises(ddpx.DDPXError, match=f"XLA_PYTHON_CLIENT_MEM_FRACTION={given} is not"):
            gpu._Plugin("", RankInfo(), 0)
    else:
        assert gpu._Plugin("", RankInfo(), 0).client_create_options()["memory_fraction"] == share


def replace_in_a_read_only_table(_):
    library = stand_in.library()
    entry = ctypes.addressof(pjrt_table._table(library).contents) + 8 * pjrt_table.Entry.PLATFORM_NAME
    pointers.protect(entry, mmap.PROT_READ)
    pjrt_table.rename_platform(library, "renamed")
    name = ctypes.string_at(*pjrt_table.call(library, pjrt_table.Entry.PLATFORM_NAME, 0, results=2))
    protection = pointers._protection(entry)
    pointers.protect(entry, mmap.PROT_READ | mmap.PROT_WRITE)
    return name, protection


def test_a_plugins_table_may_lie_in_read_only_memory():
    assert run_ranks(replace_in_a_read_only_table, 1, join=False) == [(b"renamed", mmap.PROT_READ)]


def sizes_of_launch_options(_):
    sizes = []
    fakes.use_gpu_stand_in()

    def execute(address):
        sizes.append(ctypes.c_size_t.from_address(pjrt_table.fields(address, 2)[1]).value)
        return original(address)

    original = pjrt_table.replace(stand_in.library(), pjrt_table.Entry.EXECUTE, execute)
    assert (torch.ones(1).to(ddpx.init("gpu")) + 1).item() == 2
    # The real plugin checks the size before it looks at the executable, and says what it wants.
    real, options = str(cuda_plugin._plugins()[12]), (ctypes.c_size_t * 1)(8)
    with pytest.raises(RuntimeError, match="PJRT_ExecuteOptions size") as raised:
        pjrt_table.call(real, pjrt_table.Entry.EXECUTE, 0, ctypes.addressof(options), results=8)
    assert not pjrt_table.pad_launch_options(real)
    return sizes[0], int(re.search(r"expected \D*(\d+)", str(raised.value))[1])


def test_the_pinned_plugin_takes_torch_xlas_launch_options_as_they_are():
    ((given, wanted),) = run_ranks(sizes_of_launch_options, 1, join=False)
    assert given >= wanted
