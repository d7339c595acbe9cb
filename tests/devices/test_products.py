"""Convolutions and products as an accelerator gets them, and the steps that are exported for one."""

import copy
import json
import random
import re
import sys

import torch
from torch import nn

from ddpx.backends.xla.capture import flops
from ddpx.backends.xla.capture.pace import SECONDS_AHEAD, Pace
from ddpx.backends.xla.runtime import lazy
from ddpx.flops import Counter
from tests.cli.commands import run
from tests.devices import fakes
from tests.harness import assert_close, run_ranks


def random_convolution(choices):
    dimensions, groups, is_transposed = (
        choices.randint(1, 3),
        choices.choice([1, 1, 2, 4]),
        choices.random() < 0.4,
    )
    draw = lambda *values: tuple(choices.choices(values, k=dimensions))  # noqa: E731
    options = {
        "stride": draw(1, 2, 3 if dimensions < 3 else 1),
        "dilation": draw(1, 1, 2),
        "padding": draw(0, 1, 2),
        "groups": groups,
    }
    if is_transposed:
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = tuple(map(choices.randrange, limits))
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{dimensions}d")
    layer = kind(groups * choices.randint(1, 2), groups * choices.randint(1, 3), draw(1, 2, 3), **options)
    return layer, torch.randn(2, layer.in_channels, *draw(5, 6, 8))


def with_gradients(layer, x):
    output = layer(x := x.detach().requires_grad_())
    return [output, *torch.autograd.grad(output.sin().mean(), [x, *layer.parameters()])]


def precisions(outputs):
    """For each type of product in the graph, whether it is marked exact."""
    found = re.findall(r"= (\w+)\[\S* (?:dot|convolution)\((.*)", lazy.graph_text(outputs))
    return {(dtype, "highest" in rest) for dtype, rest in found}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 4, 2, 2)
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        x = self.linear(self.second(self.first(x)))
        x = torch.einsum("bchw,bdhw->bcd", x, x)
        return torch.baddbmm(x, x, x)


def on_the_stand_in(_, cases):
    device, choices = fakes.start_for_comparing("tpu"), random.Random(0)
    torch.manual_seed(0)
    for _ in range(cases):
        layer, x = random_convolution(choices)
        exact = with_gradients(copy.deepcopy(layer).double(), x.double())
        expected = [each.float() for each in exact]
        assert_close(lazy.download(with_gradients(layer.to(device), x.to(device))), expected)
    model, x = Mixed().to(device), torch.randn(2, 3, 8, 8).to(device)
    assert precisions(outputs := with_gradients(model, x)) == {("f32", True)}
    assert flops.count(lazy.graph_text(outputs)) == 3 * 2 * 2 * (64 * 27 + 64 * 16 + 256 * 8 + 16 * 64 + 64)
    grouped, maps = nn.Conv2d(4, 8, 3, padding=1, groups=4), torch.randn(2, 4, 3, 3)
    with Counter() as eager:
        with_gradients(grouped, maps)
    traced = flops.count(lazy.graph_text(with_gradients(grouped.to(device), maps.to(device))))
    assert eager.total == traced == 3 * 2 * (2 * 8 * 9) * 9
    with torch.autocast("xla"):
        assert precisions(with_gradients(model, x)) == {("bf16", False)}


def test_convolutions_are_right_and_each_type_has_its_own_precision():
    run_ranks(on_the_stand_in, 1, 20, join=False)


def test_the_host_is_ahead_by_a_time_and_not_by_a_count(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("ddpx.backends.xla.capture.pace.time.monotonic", lambda: clock[0])
    for step_seconds in (0.01, 0.7, 30):
        pace, queued, most = Pace(), 0, 0
        for _ in range(1000):
            if pace.must_wait():
                clock[0], queued = clock[0] + queued * step_seconds, 0
                pace.caught_up()
            most = max(most, queued := queued + 1)
        assert SECONDS_AHEAD / 2 < most * step_seconds <= max(SECONDS_AHEAD, step_seconds)


def export_one(_, folder):
    from ddpx.planning import jax_bundle

    jax_bundle.write(folder, ["decoder"])


def test_exported_steps_run_under_jax_alone_and_a_wrong_one_fails(tmp_path):
    run_ranks(export_one, 1, folder := tmp_path / "steps", join=False)
    manifest = json.loads((folder / "steps.json").read_text())
    manifest["cases"][1] = manifest["cases"][0] | {"name": "wrong"}
    (folder / "steps.json").write_text(json.dumps(manifest))
    (folder / "wrong.npz").write_bytes((folder / "decoder.npz").read_bytes())
    (folder / "wrong.mlir").write_text(
        (folder / "decoder.mlir").read_text().replace("stablehlo.sqrt", "stablehlo.cbrt")
    )
    hidden = "import runpy, sys; sys.modules.update(torch=None, ddpx=None)\n"
    hidden += "runpy.run_path('steps/run.py', None, '__main__')"
    environment = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    printed = run(sys.executable, "-c", hidden, "--seconds=0", cwd=tmp_path, env=environment, status=1)
    assert "| decoder | pass |" in printed and "| wrong | FAIL |" in printed
