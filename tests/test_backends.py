"""What every back end must do, how one is chosen, and what earlier releases made."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

import ddpx
from ddpx.backends import registry
from ddpx.collectives import job
from tests.harness import ROOT, assert_close, is_xla, run_ranks
from tests.lightning.modules import Classifier, loader, trainer


def primitives(_):
    backend, values = job.current().backend, torch.arange(6.0)
    (flat,) = backend.upload([values.clone()])
    assert backend.holds(flat) and flat.device == ddpx.init() and not backend.holds(values.to("meta"))
    first, matrix = backend.split(flat, [(2,), (2, 2)])
    quotient = backend.divide(matrix, flat.new_full((), 2), torch.empty_like(matrix))
    row = backend.row_picker(1)(quotient)
    backend.write(first, torch.tensor([7.0, 8.0]))
    backend.submit()
    backend.wait()
    assert [each.tolist() for each in backend.read([first, row])] == [[7, 8], [2, 2.5]]

    def draw():
        return torch.rand(3, device=backend.device).tolist()

    host, own = torch.default_generator.get_state(), backend.random_state()
    drawn = draw()
    torch.default_generator.set_state(host)
    backend.set_random_state(own | {"another back end's": None})
    assert draw() == drawn != draw()
    assert backend.memory()["peak_bytes_used"] > 2**20
    assert (backend.statistics().compiles > 0) == is_xla()

    trainer({"profile_dir": "profile"}, 1).fit(Classifier(), loader(8))
    assert [file for file in Path("profile/rank0").rglob("*.*") if file.stat().st_size]


@pytest.mark.contract
def test_tensors_random_state_statistics_and_profiles():
    run_ranks(primitives, 1)


def taking_turns(rank):
    results = {}
    for name in ("xla", "eager"):
        device = ddpx.init(backend=name)
        torch.manual_seed(0)
        results[name] = ddpx.DistributedDataParallel(nn.Linear(2, 2).to(device)), device
    assert ddpx.init().type == "cpu" and ddpx.init(backend="xla").type == "xla"
    trainer({"backend": "eager"}).fit(Classifier(), loader(16))
    torch.distributed.all_reduce(total := torch.ones(()).to("xla"))
    assert total.item() == 2
    for _ in range(3):
        for model, device in results.values():
            model(torch.full((2,), rank + 1.0).to(device)).square().sum().backward()
    assert_close(*([each.grad for each in model.parameters()] for model, _ in results.values()))


def test_both_back_ends_take_turns_in_one_job():
    run_ranks(taking_turns, 2, join=False)


@pytest.mark.eager
@pytest.mark.parametrize(
    "option",
    [
        {"replay": True},
        {"strict": True},
        {"compile": True},
        {"cpu_kernels": False},
        {"hlo_dir": "x"},
        {"cache_dir": "x"},
    ],
)
def test_options_of_a_compiled_step_are_refused_by_name(option):
    with pytest.raises(ddpx.DDPXError, match=f"eager back end .* {next(iter(option))}="):
        ddpx.DDPXStrategy(backend="eager", **option)


@pytest.mark.eager
@pytest.mark.parametrize(
    "options",
    [{"cpu_kernels": False}, {"hlo_dir": "x"}, {"cache_dir": "x"}, {"replay": False, "compile": True}],
)
def test_the_native_back_end_refuses_by_name(options):
    with pytest.raises(ddpx.DDPXError, match=f"{next(iter(options))}="):
        ddpx.DDPXStrategy(backend="native", **options)


def test_auto_is_xla_where_that_can_serve_and_a_named_back_end_never_falls_back(monkeypatch):
    assert registry.choose("auto", "cpu") == ("xla", "cpu")
    monkeypatch.setattr("ddpx.host.hardware.gpus", lambda: 1)
    monkeypatch.setattr(registry.cuda_plugin, "is_installed", lambda: True)
    assert registry.choose("auto", "auto") == ("xla", "gpu")
    monkeypatch.setattr(registry.cuda_plugin, "is_installed", lambda: False)
    assert registry.choose("auto", "auto") == ("native", "gpu")
    with pytest.raises(ddpx.DDPXError, match=r"not its XLA plugin.*ddpx_native"):
        registry.choose("xla", "auto")
    monkeypatch.setattr(registry.metadata, "version", {"torch": "2.14.1", "torch_xla": "2.9.0"}.get)
    assert registry.choose("auto", "cpu") == ("native", "cpu")


def refusals(_):
    with pytest.raises(ddpx.DDPXError, match="replay=True"):
        ddpx.compile(lambda: None, replay=True)()
    with pytest.raises(ddpx.DDPXError, match="backend='Eager' is not one of auto, xla, native, eager"):
        ddpx.init(backend="Eager")
    with pytest.raises(ddpx.DDPXError, match="eager back end cannot use a TPU"):
        L.Trainer(strategy="ddpx_eager", accelerator="tpu")


@pytest.mark.eager
def test_what_the_eager_back_end_cannot_do_is_named():
    run_ranks(refusals, 1)


def test_one_module_reads_the_launchers_variables():
    reads = re.compile(r"""(environ|getenv)\S*["'](\w*RANK|\w*WORLD_SIZE|MASTER_|SLURM_|TORCHELASTIC_)""")
    readers = [file.name for file in (ROOT / "ddpx").rglob("*.py") if reads.search(file.read_text())]
    assert readers == ["identity.py"]
