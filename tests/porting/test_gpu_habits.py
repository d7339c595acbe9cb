"""Code that was written for CUDA. The oracle is the same code with the CPU's name in its place."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpx
from ddpx.lightning.accelerator import GpuAccelerator
from tests.harness import assert_close, environments, run_processes, run_ranks, show
from tests.lightning.modules import REPLAYED, TRACED, Classifier, Evaluated, compare_with_ddp, loader, trainer

needs_no_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="this host has CUDA")


def line_named_in(text):
    (number,) = re.findall(r"test_gpu_habits\.py:(\d+)", text)
    return Path(__file__).read_text().splitlines()[int(number) - 1]


def names_cuda(rank):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, device):
            ctx.device = device
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.tensor([2.0], device=ctx.device), None

    class Habits(Classifier):
        def on_train_start(self):
            self.is_ours = self.device.type == "xla"
            self.teacher = [nn.Linear(8, 4).cuda() if self.is_ours else nn.Linear(8, 4)]
            self.scale = [nn.LayerNorm(4).to("cuda:0" if self.is_ours else "cpu")]

        def loss(self, batch):
            cuda, weight = "cuda" if self.is_ours else "cpu", self.net[0].weight
            x = batch[0].double().type(weight.type()) + torch.arange(8).type_as(weight) / 8
            x = x + (torch.ones(8).cuda(non_blocking=True) if self.is_ours else torch.ones(8))
            x = x * torch.full((8,), 0.5).to(cuda) + torch.ones_like(x, device=torch.device(cuda, 0))
            x = x - torch.ones(8).type(torch.cuda.FloatTensor if self.is_ours else torch.FloatTensor)
            with torch.device(cuda):
                x = x + torch.eye(8)[0]
            with torch.inference_mode():
                target = self.scale[0](self.teacher[0](x.view(-1, 8))).softmax(1)

            def body(x):
                return Doubled.apply(self(x), cuda).tanh() * torch.ones(4, device=cuda)

            return (checkpoint(body, x, use_reentrant=False) - target.clone()).square().mean()

    for _, fitter in compare_with_ddp(Habits, lambda: [loader(32)], [{}], 1)[1:]:
        report = fitter.strategy.report()
        assert len(report["graphs"]) == 1 and not report["graph_cuts"]

    class Timed(Classifier):
        def on_train_batch_start(self, *_):
            torch.cuda.empty_cache()
            self.refused()

    for refused in (lambda: torch.cuda.Stream(), lambda: torch.cuda.FloatTensor([1.0])):
        module = Timed()
        module.refused = refused
        with pytest.raises(ddpx.DDPXError, match=r"needs CUDA.*device=self\.device") as raised:
            trainer(TRACED, 1).fit(module, loader(8))
        assert "torch.cuda.Stream()" in line_named_in(str(raised.value))


@needs_no_cuda
def test_cuda_stands_for_the_device_and_what_cannot_names_its_line():
    run_ranks(names_cuda, 1, join=False)


def draws_from_a_generator(rank):
    class Noisy(Classifier):
        def on_train_start(self):
            self.generator = torch.Generator(self.device).manual_seed(3)
            assert isinstance(self.generator, torch.Generator)
            assert isinstance(torch.default_generator, torch.Generator)

        def loss(self, batch):
            drawn = {"generator": self.generator}
            x = batch[0] + torch.randn(batch[0].shape, device=self.device, **drawn)
            x = x * torch.empty_like(x).uniform_(0.5, 1, **drawn)
            order = torch.randperm(len(x), device=x.device, **drawn)
            return super().loss((x[order], batch[1]))

    for _, fitter in compare_with_ddp(Noisy, lambda: [loader(40)], [{}], 1)[1:]:
        report = fitter.strategy.report()
        assert len(report["graphs"]) == 1 and not report["graph_cuts"]
    with torch.inference_mode():
        metrics = [
            trainer(each, 1).validate(Evaluated(), loader(8), verbose=False) for each in ("auto", TRACED)
        ]
    assert metrics[1][0] == pytest.approx(metrics[0][0], abs=1e-6)


def test_a_generator_for_the_device_draws_what_the_cpus_does():
    run_ranks(draws_from_a_generator, 1, join=False)


def runs_compiled_modules(rank):
    trainer("ddp", 1).fit(expected := Classifier(), loader(16))
    inner = Classifier()
    inner.net = torch.compile(inner.net, fullgraph=True)
    trainer(TRACED, 1).fit(inner, loader(16))
    trainer(REPLAYED, 1).fit(torch.compile(outer := Classifier()), loader(16))
    for module in (inner, outer):
        assert_close(list(module.parameters()), list(expected.parameters()))
    graphs = []
    torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert graphs  # After the run, it compiles again.


def test_torch_compile_runs_the_original_and_says_so_once_a_run():
    (outcome,) = outcomes = run_processes(runs_compiled_modules, environments(1))
    assert outcome.exit_code == 0, show(outcomes)
    assert outcome.output.count("Code under torch.compile runs as it was written") == 2


def takes_an_iterator(rank):
    class Fetching(Evaluated):
        def training_step(self, dataloader_iter):
            batch, batch_idx, _ = next(dataloader_iter)
            return super().training_step([each.to(self.device) for each in batch], batch_idx)

        def validation_step(self, dataloader_iter):
            batch, *_ = next(dataloader_iter)
            self.log("val_loss", self.loss(batch), batch_size=4)

        def log(self, *args, **options):
            super().log(*args, **options | {"batch_size": 4})

    compare_with_ddp(Fetching, lambda: [loader(80), loader(64)], [TRACED, REPLAYED])
    trainer(TRACED, [0, 1]).fit(Classifier(), loader(8))


@pytest.mark.contract
def test_steps_that_take_dataloader_iter():
    run_ranks(takes_an_iterator, 2, join=False)


def test_devices_may_be_listed(monkeypatch):
    assert trainer("ddpx", [0, 1]).world_size == trainer("ddpx", "0,1").world_size == 2
    monkeypatch.setattr("ddpx.host.hardware.device_count", lambda kind: 4)
    assert GpuAccelerator.parse_devices([0, 1, 2]) == 3
    with pytest.raises(ddpx.DDPXError, match="CUDA_VISIBLE_DEVICES=2,3, and pass devices=2"):
        GpuAccelerator.parse_devices([2, 3])
    for bad in ([], [0, 0], [-1], ["a"]):
        with pytest.raises(ddpx.DDPXError, match="number of replicas"):
            GpuAccelerator.parse_devices(bad)


def fails_as_lightning_does(rank):
    class Twice(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0, prog_bar=batch_idx > 0)

    class Reducing(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0, reduce_fx=torch.std)

    for module, message in ((Twice(), "with different arguments"), (Reducing(), "reduce_fx")):
        with pytest.raises(L.pytorch.utilities.exceptions.MisconfigurationException, match=message) as raised:
            trainer(TRACED, 1).fit(module, loader(16))
        assert any('self.log("loss"' in str(entry.statement) for entry in raised.traceback)
    with pytest.raises(FileNotFoundError, match=r"absent\.ckpt") as raised:
        trainer(TRACED, 1).fit(Classifier(), loader(16), ckpt_path="absent.ckpt")
    assert isinstance(raised.value, ddpx.DDPXError)
    logger, monitor = L.pytorch.loggers.CSVLogger("."), L.pytorch.callbacks.DeviceStatsMonitor()
    trainer(TRACED, 1, logger=logger, callbacks=[monitor], log_every_n_steps=1).fit(Classifier(), loader(8))
    assert "on_train_batch_end/cpu_vm_percent" in Path(logger.log_dir, "metrics.csv").read_text()
    logger, monitor = (
        L.pytorch.loggers.CSVLogger("."),
        L.pytorch.callbacks.DeviceStatsMonitor(cpu_stats=False),
    )
    trainer(TRACED, 1, logger=logger, callbacks=[monitor], log_every_n_steps=1).fit(Classifier(), loader(8))
    assert "cpu_vm_percent" not in Path(logger.log_dir, "metrics.csv").read_text()


@pytest.mark.contract
def test_bad_logs_missing_checkpoints_and_device_statistics_are_as_in_lightning():
    run_ranks(fails_as_lightning_does, 1, join=False)


def copies_views(rank):
    from safetensors.torch import load_file, save_file

    from ddpx.backends.xla.runtime import lazy
    from ddpx.checkpoint.writing import snapshot

    def views(weight):
        return {"whole": weight, "turned": weight.T, "top": weight[0], "bottom": weight[1]}

    expected = views(weight := torch.arange(4.0).view(2, 2))
    saved = snapshot(
        (on_device := views(weight.to(ddpx.init()))) | {"tied": on_device["whole"].detach()},
        {},
        lazy.download,
    )
    save_file(on_device, "views.safetensors")
    for copies in (saved, load_file("views.safetensors")):
        assert all(torch.equal(copies[name], value) for name, value in expected.items())
    assert saved["tied"] is saved["whole"]


def test_views_of_one_tensor_are_saved_with_their_own_values():
    run_ranks(copies_views, 1)
