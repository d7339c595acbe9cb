"""Train one model under Lightning's own single device and under ddpx, and compare how its weights moved."""

import copy
import math
from dataclasses import dataclass, field

import lightning as L
import torch
from torch.utils.data import DataLoader

from ddpx.nested import map_tensors
from tests.lightning.modules import trainer

# Up to five traces come before the first replay.
STEPS = 6
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}
# The norm of the first update, whatever the model's gradients are.
_STRIDE = 0.01
# The most that rounding is believed to explain, of the change of all weights together.
_MOST_ROUNDING = 0.1


@dataclass
class Outcome:
    # "same", "same in float64", "wrong", "raised" or "aborted".
    verdict: str
    # For the training step, the validation step, and outside them.
    compiles: tuple[int, int, int] = (0, 0, 0)
    cuts: int = 0
    replays: bool = False
    # The largest difference in any tensor, as a share of what is allowed.
    error: float = math.nan
    notes: list[str] = field(default_factory=list)

    @property
    def runs(self):
        return self.verdict not in ("raised", "aborted")

    @property
    def is_one_graph(self):
        return self.runs and self.compiles[:2] == (1, 1) and not self.cuts


class Task(L.LightningModule):
    def __init__(self, model, loss, rate):
        super().__init__()
        self.model, self.loss, self.rate = model, loss, rate

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(self.model, batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.rate, momentum=0.5)


def prepare(specimen, seed):
    L.seed_everything(seed, verbose=False)
    model = specimen.build().train()
    for parameter in model.parameters():
        # A branch that starts scaled by 0 would have no gradients to compare.
        if parameter.min() == parameter.max():
            parameter.data += 0.1 * torch.randn_like(parameter)
    batches = [specimen.batch(model) for _ in range(STEPS + 2)]
    probe = copy.deepcopy(model)
    specimen.loss(probe, batches[0]).backward()
    for parameter, probed in zip(model.parameters(), probe.parameters(), strict=True):
        parameter.requires_grad_(probed.grad is not None)  # DDP too refuses unused parameters.
    norm = torch.nn.utils.get_total_norm([p.grad for p in probe.parameters() if p.grad is not None]).item()
    assert 0 < norm < math.inf, f"the gradient's norm is {norm}"
    return Task(model, specimen.loss, _STRIDE / norm), batches


def fit(task, batches, strategy, dtype, epochs=1):
    """Return the state after training, the validation loss and ddpx's report."""
    task = copy.deepcopy(task).to(dtype)
    batches = map_tensors(batches, lambda each: each.to(dtype) if each.is_floating_point() else each.clone())
    loaders = [DataLoader(part, batch_size=None) for part in (batches, batches[STEPS:])]
    L.seed_everything(0, verbose=False)
    schedule = {"max_steps": epochs * STEPS, "limit_train_batches": STEPS}
    fitter = trainer(strategy, 1, use_distributed_sampler=False, **schedule)
    fitter.fit(task, *loaders)
    report = None if strategy == "auto" else fitter.strategy.report()
    return task.state_dict(), fitter.callback_metrics.get("loss"), report


def differences(start, ours, eager, dtype):
    """For each tensor, the distance between the two results, as a share of what eager's change allows."""
    start, ours, eager = ({k: v.double() for k, v in state.items()} for state in (start, ours, eager))
    changes = {name: (eager[name] - start[name]).norm().item() for name in start}
    sizes = {name: max(value.numel(), 1) ** 0.5 for name, value in start.items()}
    moved = sorted(changes[name] / sizes[name] for name in start if changes[name])
    shares = {}
    for name in start:
        # A gradient that is 0 on paper, as of a bias before a norm, holds only its neighbours' rounding.
        change = changes[name] + 0.01 * moved[len(moved) // 2] * sizes[name]
        allowed = TOLERANCES[dtype] * change + torch.finfo(dtype).eps * eager[name].norm().item()
        shares[name] = (ours[name] - eager[name]).norm().nan_to_num(math.inf).item() / allowed
    return shares


def _errors(task, result, expected, dtype):
    shares = differences(task.state_dict(), result[0], expected[0], dtype)
    if result[1] is not None:
        gap = (result[1].double() / expected[1].double() - 1).abs().nan_to_num(math.inf).item()
        shares["the validation loss"] = gap / 1e-4
    worst = max(shares, key=shares.get)
    return shares[worst], worst


def _overall_gap(task, ours, eager):
    start = dict(task.named_parameters())
    gap, change = (
        torch.nn.utils.get_total_norm([other[name] - eager[name] for name in start])
        for other in (ours, start)
    )
    return (gap / change).item()


def _differs_from_no_replay(task, batches, strategy):
    """A recorded step runs under a dispatch mode, which changes some of torch's formulas."""
    plain, replayed = (
        fit(task, batches, strategy | {"replay": each}, torch.float32, 2) for each in (False, "auto")
    )
    return [name for name, value in plain[0].items() if not torch.equal(value, replayed[0][name])]


def judge(specimen, seed=0, **options):
    task, batches = prepare(specimen, seed)
    strategy = {"replay": "auto"} | options
    expected, result = (fit(task, batches, each, torch.float32) for each in ("auto", strategy))
    error, worst = _errors(task, result, expected, torch.float32)

    report = result[2]
    graphs = report["graphs"]
    compiles = [
        sum(graph["compiles"] for graph in graphs if graph["name"].startswith(step))
        for step in ("training", "validation")
    ]
    outcome = Outcome(
        "same",
        (*compiles, report["compiles"] - sum(compiles)),
        len(report["graph_cuts"]),
        report["replayed_calls"] > 0,
        error,
        [*report["graph_cuts"], *{f"{g['name']}: {g['reason']}" for g in graphs if not g["expected"]}],
    )
    if strategy["replay"] and not outcome.replays:
        outcome.notes.append(f"not replayed: {report['not_replayed']['training step']}")
    is_exact = report["backend"] == "native" and strategy["replay"] and not options.get("compile")
    if is_exact and (names := _differs_from_no_replay(task, batches, strategy)):
        outcome.verdict = "wrong"
        outcome.notes.append(f"{len(names)} tensors differ from those of replay=False, such as {names[0]}")
    elif error > 1:
        # One input of a ReLU that rounds to the other side of 0 moves a small batch's gradient by more than
        # the tolerance. In float64 that does not happen, and a wrong formula stays as wrong.
        gap = _overall_gap(task, result[0], expected[0])
        outcome.notes.append(f"float32: {worst} is off by {error:.3g} tolerances, all weights by {gap:.2%}")
        outcome.verdict = "wrong"
        if gap < _MOST_ROUNDING:
            expected, result = (fit(task, batches, each, torch.float64) for each in ("auto", strategy))
            outcome.error, worst = _errors(task, result, expected, torch.float64)
            if outcome.error <= 1:
                outcome.verdict = "same in float64"
            else:
                outcome.notes.append(f"float64: {worst} is off by {outcome.error:.3g} tolerances")
    return outcome
