"""Replay gives tracing's numbers, or an error. It never gives others in silence."""

import gc
import random
import types

import lightning as L
import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torchmetrics
from torch import nn

import ddpx
from ddpx.xla import lazy
from ddpx.xla.step import cached_graph
from tests.harness import Counts, assert_close, run_ranks
from tests.lightning.modules import REPLAYED, TRACED, Classifier, PerBatch, loader, trainer

SCALE = 1.0


def plain_loop(replay, steps, weight=lambda loop, index: 1.0, between=lambda loop, index: None):
    """Train with dropout, batch norm and a schedule. Returns the numbers, and how often the Python ran."""
    device = ddpx.init()
    random.seed(0)
    torch.manual_seed(0)
    torch_xla.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    loop = types.SimpleNamespace(model=model, weight=1.0, kept=[], total=torch.zeros(()).to(device))
    loop.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loop.metric = torchmetrics.SumMetric(nan_strategy="disable").to(device)
    loop.unread_name = loop.settings = {"weight": 1.0}
    loop.aliases, traces = model.state_dict(), []
    note_trace, now = traces.append, [0]
    read_now = now.__getitem__  # A method of a builtin hides its object from replay.

    def step(inputs):
        note_trace(None)
        optimizer.zero_grad()
        loss = model(inputs).square().mean() * weight(loop, read_now(0))
        loss.backward()
        optimizer.step()
        loop.total += loss.detach()
        loop.metric.update(loss.detach())
        return {"loss": loss}

    compiled, losses = ddpx.compile(step, replay=replay), []
    for now[0] in range(steps):
        between(loop, now[0])
        losses.append(compiled(torch.randn(8, 4).to(device))["loss"])
        loop.scheduler.step()
    numbers = [loss.detach() for loss in losses], loop.aliases, loop.total, loop.metric.sum_value, loop.kept
    return (*numbers, loop.metric.update_count), len(traces)


def set_global(loop, index):
    global SCALE
    SCALE = 1.0 if index < 7 else 0.5


def keep_copies(loop, index):
    if index == 5:
        loop.kept += [loop.model[0].bias.detach().clone(), torch.empty_like(loop.model[0].bias)]
        loop.kept[1].copy_(loop.model[0].bias.detach())


def average_lazily(loop, index):
    """Reads a buffer that the next replay donates, in an op that nothing launches."""
    if index > 4:
        loop.kept[:] = [loop.model[0].bias.detach() + sum(loop.kept)]


def stepping_a_scheduler(loop, index):
    loop.scheduler.step()
    return 1.0


def keeping_a_tensor(loop, index):
    loop.kept.append(loop.model[0].bias.detach().sum())
    return 1.0


# The most traces that 14 calls may take, and how the step differs from the plain one.
CASES = {
    "nothing changes": (5, {}),
    "copies are made between steps": (8, {"between": keep_copies}),
    "a weight is read between steps": (5, {"between": average_lazily}),
    "an attribute": (
        8,
        {
            "weight": lambda loop, _: loop.weight,
            "between": lambda loop, i: setattr(loop, "weight", 1 + i // 7),
        },
    ),
    "an object with two names": (
        8,
        {
            "weight": lambda loop, _: loop.settings["weight"],
            "between": lambda loop, i: loop.settings.update(weight=1 + i // 7),
        },
    ),
    "a global": (8, {"weight": lambda *_: SCALE, "between": set_global}),
    "evaluation mode": (8, {"between": lambda loop, index: loop.model[2].train(index < 7)}),
    "a parameter is unfrozen": (8, {"between": lambda loop, index: loop.model[0].requires_grad_(index >= 7)}),
    "a metric is reset": (5, {"between": lambda loop, index: index == 7 and loop.metric.reset()}),
    "a hidden value at every step": (14, {"weight": lambda loop, index: 1 / (index + 1)}),
    "random": (14, {"weight": lambda *_: 1.0 if random.random() < 0.8 else 2.0}),
    "a scheduler inside the step": (14, {"weight": stepping_a_scheduler}),
    "a tensor is kept": (14, {"weight": keeping_a_tensor}),
}


def plain_cases(rank):
    for name, (most_traces, case) in CASES.items():
        print(name, flush=True)
        expected, _ = plain_loop(False, 14, **case)
        counts = Counts()
        numbers, traces = plain_loop(True, 14, **case)
        assert_close(numbers, expected, 1e-6)
        assert traces <= most_traces
        if not case:
            assert (counts.compiles, counts.executions) == (1, 14)
    with pytest.raises(ddpx.DDPXError, match=r"changed from 1 to 0\.5.*8 replayed calls.*replay=False"):
        plain_loop(True, 14, weight=lambda loop, index: 1.0 if index < 7 else 0.5)


def test_a_plain_loop_gets_tracings_numbers_or_an_error():
    run_ranks(plain_cases, 1, deadline=400)


def replay_costs(rank):
    device = ddpx.init()
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(inputs):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    launches, run = [], cached_graph.run

    def noting_the_launch(graph, inputs, targets):
        launches.append((lazy.buffer_handles(inputs), lazy.buffer_handles(targets), lazy.counter("MarkStep")))
        before = gc.get_stats()
        outputs = run(graph, inputs, targets)
        assert gc.get_stats() == before
        return outputs

    compiled, closures = ddpx.compile(step, replay=True), []
    for index in range(9):
        if index == 6:
            cached_graph.run = noting_the_launch
            gc.set_threshold(10)  # As if the model had thousands of tensors.
        xm.add_step_closure(closures.append, [index])
        compiled(torch.randn(8, 5).to(device))
    assert closures == list(range(9)) and gc.isenabled()
    assert len({syncs for *_, syncs in launches}) == 1
    inputs, targets, _ = launches[-1]
    # In any other order XLA would give one tensor's buffer to another, and copy.
    assert [handle for handle in inputs if handle in targets] == targets
    # The weights, their two moments and a count of steps; then the batch, and a few scalars.
    assert len(targets) == 3 * 8 + 1 and len(inputs) < len(targets) + 8


def test_a_replay_updates_in_place_with_few_inputs_and_no_sync_or_garbage_collection():
    run_ranks(replay_costs, 1)


def lightning_cases(rank):
    class Weighted(Classifier):
        def __init__(self, weight):
            super().__init__()
            self.weight, self.annealed, self.history = weight, 1.0, []

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.annealed = 0.5 if batch_idx > 5 else 1.0
            self.history.append(self.trainer.callback_metrics["logged"].item())

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) * self.weight(self, batch_idx)
            self.log("logged", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 8), "interval": "step"}
            ]

    class Counting(L.Callback):
        calls = 0

        def on_after_backward(self, *_):
            self.calls += 1

    for weight, extra, replays in [
        (lambda module, _: module.annealed, [], True),
        (lambda module, _: 1.0 / (module.current_epoch + 1), [], True),
        (lambda module, _: module.optimizers().param_groups[0]["lr"], [], True),
        (lambda module, _: 2.0 if module.global_step == 7 else 1.0, [], False),
        (lambda _, batch_idx: 2.0 if batch_idx == 7 else 1.0, [], False),
        (lambda *_: 1.0, [Counting()], False),
    ]:
        outcomes = []
        for strategy in (TRACED, REPLAYED):
            module, counter = Weighted(weight), PerBatch()
            fitter = trainer(strategy, 1, max_epochs=2, callbacks=[counter, *extra])
            fitter.fit(module, loader(48))
            outcomes.append((module.state_dict(), module.history, counter.losses, fitter.global_step))
            assert counter.compiles[-1] <= 1
        assert_close(*outcomes, 1e-6)
        assert (fitter.strategy.report()["replayed_calls"] > 5) == replays
        assert all(callback.calls == 48 for callback in extra)


def test_a_lightning_module_that_looks_at_progress_gets_tracings_numbers():
    run_ranks(lightning_cases, 1)
