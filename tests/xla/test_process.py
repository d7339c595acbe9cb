"""The process stays usable: for TorchScript, and after Ctrl-C."""

import copy
import signal

import pytest
import torch
import torch_xla
from torch import nn

import ddpx
from ddpx.backends.xla.runtime import lazy
from tests.harness import assert_close, run_ranks
from tests.lightning.modules import REPLAYED, TRACED, Classifier, compare_with_ddp, loader


class Scripted(Classifier):
    def layers(self):
        first = torch.jit.script(nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh()))
        torch.jit.trace(nn.Linear(6, 6), torch.ones(1, 6)).save("saved.pt")
        return nn.Sequential(first, torch.jit.load("saved.pt"), nn.Linear(6, 4))


def torchscript(_):
    ddpx.init("cpu")
    compare_with_ddp(
        Scripted,
        lambda: [loader(32)],
        [TRACED, REPLAYED],
        1,
        "auto",
        lambda: {"use_distributed_sampler": False},
    )
    model = Scripted().eval()
    expected = model(torch.ones(2, 8))
    assert_close(model.to("xla")(torch.ones(2, 8).to("xla")), expected)
    assert_close(model.cpu().to(torch.float64)(torch.ones(2, 8).double()).float(), expected)


def test_a_model_that_holds_torchscript_moves_and_trains():
    run_ranks(torchscript, 1, join=False)


def interrupting(name, at):
    """Ctrl-C arrives during this call of the binding, and Python sees it on the call's return."""
    bindings, calls = torch_xla._XLAC, []
    original = getattr(bindings, name)

    def call(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(name)
        if len(calls) == at:
            setattr(bindings, name, original)
            signal.raise_signal(signal.SIGINT)
        return result

    setattr(bindings, name, call)


def interrupted(_):
    device = ddpx.init()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The sync before a trace, its compile, its launch, and a replay's launch.
    for name, at, replay in (
        ("_xla_step_marker", 1, False),
        ("_xla_warm_up_cache", 1, False),
        ("_run_cached_graph", 1, False),
        ("_run_cached_graph", 5, True),
    ):
        eager = nn.Linear(2, 2)
        model = copy.deepcopy(eager).to(device)
        optimizers = {each: torch.optim.SGD(each.parameters(), 0.1) for each in (eager, model)}

        def train(model, x, optimizers=optimizers):
            optimizers[model].zero_grad()
            model(x).square().sum().backward()
            optimizers[model].step()

        step, x, done = ddpx.compile(train, replay=replay), torch.ones(2).to(device), 0
        interrupting(name, at)
        with pytest.raises(KeyboardInterrupt):
            while True:
                step(model, x)
                done += 1
        assert not lazy.in_compiled_step()
        step(model, x)
        for _ in range(done + 1 + (name != "_xla_step_marker")):
            train(eager, torch.ones(2))
        assert_close(model.state_dict(), eager.state_dict())


def test_ctrl_c_leaves_compiling_on_and_the_weights_whole():
    run_ranks(interrupted, 1)
