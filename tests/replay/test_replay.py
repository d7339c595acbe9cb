"""Nobody can tell replay from tracing, and ordinary steps are replayed."""

import copy
import gc
import logging
import random
import sys
import types
import weakref

import coverage
import lightning as L
import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpx
from ddpx import trace
from ddpx.backends.xla.capture import cached_graph
from ddpx.backends.xla.runtime import lazy
from ddpx.capture import recordings
from tests.harness import Counts, assert_close, run_ranks
from tests.lightning.modules import TRACED, Classifier, PerBatch, loader, trainer
from tests.replay import cases

STEPS = 14
SCALE = 1.0


def plain_loop(
    mode, weight=lambda loop, index: 1.0, between=lambda loop, index: None, forward=nn.Module.__call__
):
    """Train with dropout, batch norm and a schedule. Returns the numbers, and how many calls were traced."""
    device = torch_xla.device()
    random.seed(0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    loop = types.SimpleNamespace(model=model, weight=1.0, kept=[], total=torch.zeros(()).to(device))
    loop.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loop.metric = torchmetrics.SumMetric().to(device)
    loop.aliases, replays = model.state_dict(), []

    def step(inputs, index):
        trace.on_replay(lambda: replays.append(None))
        optimizer.zero_grad()
        loss = forward(model, inputs).square().mean() * weight(loop, index)
        loss.backward()
        optimizer.step()
        loop.total += loss.detach()
        loop.metric.update(loss.detach())
        return {"loss": loss}

    compiled, losses = ddpx.compile(step, replay=mode), []
    for index in range(STEPS):
        between(loop, index)
        losses.append(compiled(torch.randn(8, 4).to(device), index)["loss"])
        loop.scheduler.step()
    gradients = [each.grad for each in model.parameters()]
    numbers = losses, loop.aliases, gradients, loop.total, loop.metric.sum_value, loop.kept, torch.rand(1)
    return (*numbers, loop.metric.update_count, loop.scheduler.get_last_lr()), STEPS - len(replays)


def set_global(loop, index):
    global SCALE
    SCALE = 1.0 if index < 7 else 0.5


def keep_copies(loop, index):
    if index == 5:
        loop.kept += [loop.model[0].bias.detach().clone(), torch.empty_like(loop.model[0].bias)]
        loop.kept[1].copy_(loop.model[0].bias.detach())
        loop.kept.append(loop.model[0].bias.detach().to(copy=True))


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


def recomputing(is_reentrant):
    def forward(model, inputs):
        hidden = nn.functional.dropout(model[:2](inputs), 0.1)
        return checkpoint(model[2:], hidden, use_reentrant=is_reentrant)

    return forward


def keep_a_view(loop, index):
    loop.view = getattr(loop, "view", None) if index else loop.model[0].weight.detach()[1]


def replace_the_data(loop, index):
    loop.total.data = loop.total * 0.5
    return 1.0


# The most traces that the calls may take, and how the step differs from the plain one.
CASES = {
    "nothing changes": (4, {}),
    "copies are made between steps": (4, {"between": keep_copies}),
    "a weight is read between steps": (4, {"between": average_lazily}),
    "a view of a weight is kept": (4, {"between": keep_a_view, "weight": lambda loop, _: loop.view.sum()}),
    "a global": (6, {"weight": lambda *_: SCALE, "between": set_global}),
    "evaluation mode": (6, {"between": lambda loop, index: loop.model[2].train(index < 7)}),
    "a parameter is unfrozen": (8, {"between": lambda loop, index: loop.model[0].requires_grad_(index >= 7)}),
    "a metric is reset": (4, {"between": lambda loop, index: index == 7 and loop.metric.reset()}),
    "an annealed weight": (4, {"weight": lambda loop, index: min(1, 1 / (index + 1)) ** 0.5}),
    "LayerDrop's draw": (4, {"weight": lambda *_: 2.0 if torch.rand([]) < 0 else 1.0}),
    "a tensor is kept": (4, {"weight": keeping_a_tensor}),
    "a tensor's data is replaced": (STEPS, {"weight": replace_the_data}),
    "checkpointing with dropout": (4, {"forward": recomputing(False)}),
    "reentrant checkpointing": (4, {"forward": recomputing(True)}),
    "random": (STEPS, {"weight": lambda *_: 1.0 if random.random() < 0.8 else 2.0}),
    "a scheduler before the update": (STEPS, {"weight": stepping_a_scheduler}),
}


def plain_cases(rank):
    for name, (most_traces, case) in CASES.items():
        print(name, flush=True)
        counts = Counts()
        expected, _ = plain_loop(False, **case)
        compiles = counts.compiles
        numbers, traces = plain_loop("auto", **case)
        assert_close(numbers, expected, 0)
        assert traces <= most_traces and counts.compiles == compiles, (traces, compiles, counts.compiles)
        if not case:
            assert (counts.compiles, counts.executions) == (1, 2 * STEPS)


def test_a_plain_loop_gets_tracings_bits_from_the_same_executable():
    run_ranks(plain_cases, 1, deadline=400)


def generated(rank):
    recordings.FIRST_CHECK = 2  # So that the second line of defence would speak up.
    wrong, replayed = cases.compare([*range(60), 864, 1284, 1414, 1458])
    assert not wrong and replayed > 30, [cases.generate(seed) for seed in wrong]

    lines = []

    def debugger(frame, event, _):
        if frame.f_code.co_name == "run" and frame.f_globals["__name__"] == "case":
            lines.append(event)
            return debugger

    sys.settrace(debugger)
    assert cases.compare(range(6)) == ([], 0) and sys.gettrace() is debugger
    sys.settrace(None)
    assert lines.count("call") == 2 * 6 * cases.STEPS
    with coverage.Coverage(data_file=None, include=[__file__]).collect():
        assert not cases.compare(range(6))[0]


def test_generated_steps_cannot_tell_replay_from_tracing():
    run_ranks(generated, 1, join=False, deadline=400)


def speaking(rank):
    said, x = [], torch.ones(2).to(ddpx.init())
    logging.getLogger("ddpx").addFilter(lambda record: said.append(record.getMessage()))
    table, settings = list(range(40)), types.SimpleNamespace(name="")

    def printing(x, index):
        print(index)

    def indexing(x, index):
        return x * table[index]

    def naming(x, index):
        return x * len(settings.name)

    for step, words in ((printing, "calls print"), (indexing, "uses index"), (naming, "reads `name`")):
        compiled = ddpx.compile(step)
        for index in range(40):
            settings.name += "a"
            compiled(x, index)
        (notice,) = said
        assert f"not replayed: {__file__}:{step.__code__.co_firstlineno + 1} {words}" in notice, notice
        said.clear()

    # ddpx's own code is not observed, so a fault in it is what the checks are for.
    recordings.FIRST_CHECK, hidden = 2, {"__name__": "ddpx.backends.xla.faulty", "scale": 1.0}
    faulty = eval("lambda x: x * scale", hidden)

    def run(mode):
        compiled, results = ddpx.compile(faulty, replay=mode), []
        for index in range(8):
            hidden["scale"] = 1.0 if index < 3 else 0.5
            results.append(compiled(x)[0].item())
        return results

    message = r"changed from 1 to 0\.5.*2 replayed calls, from step 2 on.*saved before step 2.*replay=False"
    for mode in ("auto", True):
        with pytest.raises(ddpx.DDPXError, match=message):
            run(mode)
    assert run(False)[3:] == [0.5] * 5
    with pytest.raises(ddpx.DDPXError, match="replay='always' is not"):
        ddpx.DDPXStrategy(replay="always")


def test_a_step_that_is_not_replayed_names_its_line_once():
    run_ranks(speaking, 1)


def forgetting(rank):
    x, layers = torch.ones(2).to(device := ddpx.init()), [nn.Linear(2, 2).to(device)]
    step, first = ddpx.compile(torch.no_grad()(lambda x: layers[0](x))), weakref.ref(layers[0])
    for index in range(270):
        if index == 5:
            layers[0] = nn.Linear(2, 2).to(device)
        step(x)
    gc.collect()
    assert first() is None


def test_a_recording_that_is_not_used_lets_go_of_what_it_read():
    run_ranks(forgetting, 1)


def unfinished(rank):
    device = ddpx.init()
    layer, expected = nn.Linear(3, 3), []
    for model, wrap in ((layer, lambda step: step), (copy.deepcopy(layer).to(device), ddpx.compile)):
        inputs, step = (
            torch.ones(2, 3).to(model.bias.device),
            wrap(lambda x, model=model: model(x).tanh().chunk(2)),
        )
        for _ in range(6):
            step(inputs)[1].square().sum().backward()
        expected.append(model.weight.grad)
    assert_close(*expected)


def test_a_backward_pass_may_follow_its_step():
    run_ranks(unfinished, 1)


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

    compiled, closures = ddpx.compile(step), []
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

    class Averaging(L.Callback):
        def on_train_start(self, trainer, module):
            self.shadow = [each.detach() + 0 for each in module.parameters()]

        def on_before_zero_grad(self, trainer, module, optimizer):
            decay = min(0.99, (1 + trainer.global_step) / (10 + trainer.global_step))
            for shadow, parameter in zip(self.shadow, module.parameters(), strict=True):
                shadow.mul_(decay).add_(parameter.detach(), alpha=1 - decay)

    def one(*_):
        return 1.0

    for number, (weight, callback, options) in enumerate(
        [
            (lambda module, _: module.annealed, None, {}),
            (lambda module, _: 1.0 / (module.current_epoch + 1), None, {}),
            (lambda module, _: module.optimizers().param_groups[0]["lr"], None, {}),
            (lambda module, _: 2.0 if module.global_step == 7 else 1.0, None, {}),
            (lambda _, batch_idx: 2.0 if batch_idx == 7 else 1.0, None, {}),
            (one, Counting, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
            (one, Averaging, {}),
        ]
    ):
        outcomes = []
        for strategy in (TRACED, {}):
            module, counter, extra = Weighted(weight), PerBatch(), [callback()] if callback else []
            fitter = trainer(strategy, 1, max_epochs=2, callbacks=[counter, *extra], **options)
            fitter.fit(module, loader(64))
            state = [vars(each) for each in extra]
            state = [(each.get("calls"), each.get("shadow")) for each in state]
            progress = fitter.fit_loop.state_dict()
            outcomes.append(
                (module.state_dict(), module.history, counter.losses, hash(repr(progress)), state)
            )
        assert counter.compiles[-1] <= 1
        assert_close(*outcomes, 0)
        report = fitter.strategy.report()
        assert report["replayed_share"] > 0.55, (number, report)


def test_a_lightning_module_that_looks_at_progress_is_replayed_with_tracings_bits():
    run_ranks(lightning_cases, 1)
