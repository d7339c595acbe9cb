"""Steps whose Python changes their graph: each compile names its cause, and moving slices cost just one."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import ddpx
from tests.harness import assert_close, compiled, init, run_ranks
from tests.lightning.modules import TRACED, Classifier, Evaluated, compare_with_ddp, loader, trainer


def line_named_in(text):
    number = re.search(r"test_recompiles\.py:(\d+)", text)[1]
    return Path(__file__).read_text().splitlines()[int(number) - 1]


def moves_slices(rank):
    from timm.data import Mixup

    class Mixing(Classifier):
        def __init__(self):
            super().__init__()
            self.mix = Mixup(mixup_alpha=0, cutmix_alpha=1.0, num_classes=4)
            self.register_buffer("queue", torch.zeros(4, 12))
            self.register_buffer("history", torch.zeros(10, 4))

        def training_step(self, batch, batch_idx):
            images, labels = self.mix(batch[0].view(4, 1, 2, 4), batch[1])
            x, (start, end) = images.flatten(1), sorted(np.random.randint(0, 9, 2))
            x[:, start:end] = x[batch[1], start:end]
            x[..., end:] = 0.5
            logits = self(x).clone()
            logits[:, : batch_idx % 4] = logits.flip(0)[:, : batch_idx % 4]
            self.queue[:, batch_idx % 3 * 4 : batch_idx % 3 * 4 + 4] = logits.detach().T
            self.history[-batch_idx] = logits.detach()[0]
            return F.cross_entropy(logits, labels) + (logits @ self.queue.clone()).mean()

    for _, fitter in compare_with_ddp(Mixing, lambda: [loader(40)], [{}], 1)[1:]:
        _, second = fitter.strategy.report()["graphs"]
        assert "writes to a slice that moves" in second["reason"] and "self." in line_named_in(
            second["reason"]
        )


def test_writes_to_slices_that_move_compile_once_more():
    run_ranks(moves_slices, 1, join=False)


def writes_as_eager_does(rank):
    device, random = init(), np.random.default_rng(0)

    def write(x, index, value):
        x = x.clone()
        x[index] = value
        return x

    def item(size):
        start, stop = (None if end == 6 else int(end) for end in random.integers(-6, 7, 2))
        return [slice(start, stop), slice(None), int(random.integers(-size, size)), slice(start, stop, 2)][
            random.choice(4, p=[0.5, 0.25, 0.2, 0.05])
        ]

    step, x = compiled(write), torch.randn(3, 4, 5)
    for _ in range(60):
        index = [(item(3),), (item(3), item(4)), (..., item(5)), (item(3), ..., item(5))][random.integers(4)]
        shape = [size if random.random() < 0.7 else 1 for size in x[index].shape][random.integers(2) :]
        value = torch.randn(shape, dtype=torch.float64)
        assert_close(step(x.to(device), index, value.to(device)), write(x, index, value), 0)


def test_any_write_to_a_slice_gives_eagers_values():
    run_ranks(writes_as_eager_does, 1)


def names_lines(rank):
    class Varying(Classifier):
        def training_step(self, batch, batch_idx):
            return self.vary(self(batch[0]), batch_idx).sum()

    cases = {
        r"slices at .*1:3.*where it sliced at .*0:2.*index with a tensor": lambda x, n: x[:, n : n + 2],
        r"calls cos, where the step called sin": lambda x, n: (x * n).cos() if n else (x * n).sin(),
        r"gives softmax \(1\), where it gave \(0\)": lambda x, n: (x + n).softmax(n),
        r"gives repeat \(2, 1\)": lambda x, n: x.repeat(n + 1, 1),
        r"value that .* reads from the device": lambda x, n: x.sin() if (x.sum() * n).item() else x.cos(),
    }
    for reason, vary in cases.items():
        module, fitter = Varying(), trainer(TRACED, 1)
        module.vary = vary
        fitter.fit(module, loader(8))
        second = fitter.strategy.report()["graphs"][1]["reason"]
        assert re.search(reason, second) and "lambda x, n" in line_named_in(second), second

    class Summing(Classifier):
        def training_step(self, batch):
            return self(batch.sum().expand(8)).square().sum()

    def fit_strictly(*shapes):
        fitter = trainer({"strict": True}, 1, use_distributed_sampler=False)
        fitter.fit(Summing(), DataLoader([torch.ones(shape) for shape in shapes], batch_size=None))
        return fitter.strategy.report()["graphs"][-1]["reason"]

    assert fit_strictly((8, 5), (8, 5), (3, 5)).startswith("a short last batch")
    for last in ((8, 6), (8, 4), (3, 7), (9, 5)):
        with pytest.raises(ddpx.DDPXError, match=r"step 2: batch changed from \(8, 5\)"):
            fit_strictly((8, 5), (8, 5), last)

    fitter, module = trainer(TRACED, 1), Evaluated()
    fitter.validate(module, loader(14, 7), verbose=False)
    report = fitter.strategy.report()
    assert [graph["name"] for graph in report["graphs"]] == ["validation step"] and report[
        "traced_calls"
    ] == 2
    module.net[0].requires_grad_(False)
    fitter.fit(module, loader(14, 7))
    fitter.test(module, loader(10, 5), verbose=False)
    report = fitter.strategy.report()
    assert [graph["name"] for graph in report["graphs"]] == ["training step", "test step"]
    assert report["buckets"] == [{"dtype": "float32", "tensors": 2, "bytes": 4 * (7 * 4 + 4)}]


def test_each_recompile_names_a_line_or_an_input_and_the_report_is_whole():
    run_ranks(names_lines, 1, join=False)


def writes_by_mask(rank):
    def step(x, mask, row, scale):
        y = x * 2
        y[mask] = 0.5
        y[mask[:, :, 0]] = row
        y[:, mask[0]] = scale
        y[-9:, :-9] = 1.0
        total = (y * y)[-9:].sum()
        return total, torch.autograd.grad(total, (x, row, scale))

    torch.manual_seed(0)
    given = torch.randn(2, 3, 4), torch.rand(2, 3, 4) < 0.3, torch.randn(4), torch.tensor(3.0)
    results = [
        run(*(each.to(device).requires_grad_(each.is_floating_point()) for each in map(torch.clone, given)))
        for run, device in ((step, "cpu"), (compiled(step, strict=True), init()))
    ]
    assert_close(*results)


def test_a_write_by_mask_cuts_nothing_and_slices_may_reach_past_the_start():
    run_ranks(writes_by_mask, 1)


def normalizes(rank):
    class Normed(Classifier):
        def __init__(self):
            super().__init__()
            norms = torch.nn.utils.parametrizations
            wraps = (norms.weight_norm, norms.spectral_norm, torch.nn.utils.weight_norm)
            layers = (wrap(torch.nn.Linear(8, 8)) for wrap in (*wraps, torch.nn.utils.spectral_norm))
            self.first = torch.nn.Sequential(*layers)

        def training_step(self, batch):
            deviation, mean = torch.std_mean(x := self.first(batch[0]), dim=1, keepdim=True)
            variance, _ = torch.var_mean(x)
            return F.cross_entropy(self((x - mean) / deviation), batch[1]) + variance

    for _, fitter in compare_with_ddp(Normed, lambda: [loader(40)], [{}], 1)[1:]:
        report = fitter.strategy.report()
        assert [graph["compiles"] for graph in report["graphs"]] == [1] and not report["graph_cuts"], report


def test_weight_norm_spectral_norm_and_std_mean_are_one_graph():
    run_ranks(normalizes, 1, join=False)
