"""Every dense first-order optimizer of torch.optim, under every scheduler, against itself on the CPU."""

import copy
import inspect

import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedule

import ddpx
from ddpx.optim.entries import Counter
from tests.harness import Counts, assert_close, run_ranks

SETTINGS = [
    (optim.SGD, {}, lambda o: schedule.StepLR(o, 3)),
    (
        optim.SGD,
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        lambda o: schedule.CyclicLR(o, 0, 0.1, 3),
    ),
    (
        optim.SGD,
        {"momentum": 0.9, "nesterov": True, "maximize": True},
        lambda o: schedule.MultiStepLR(o, [2]),
    ),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True}, lambda o: schedule.OneCycleLR(o, 0.05, 20)),
    (
        optim.AdamW,
        {"betas": (0.0, 0.9)},
        lambda o: schedule.LambdaLR(o, lambda step: [0, 1, 100, 1][step % 4] / 9),
    ),
    (optim.Adamax, {"weight_decay": 0.1}, lambda o: schedule.CosineAnnealingLR(o, 5)),
    (optim.NAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}, lambda o: schedule.LinearLR(o)),
    (optim.RAdam, {"weight_decay": 0.1}, lambda o: schedule.ExponentialLR(o, 0.9)),
    (optim.RAdam, {"betas": (0.9, 0.9)}, lambda o: schedule.PolynomialLR(o, 20)),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}, lambda o: schedule.ConstantLR(o)),
    (optim.Adadelta, {"weight_decay": 0.1}, lambda o: schedule.CosineAnnealingWarmRestarts(o, 4)),
    (
        optim.RMSprop,
        {"momentum": 0.5, "centered": True},
        lambda o: schedule.MultiplicativeLR(o, lambda _: 0.9),
    ),
    (optim.Rprop, {}, lambda o: schedule.ChainedScheduler([schedule.StepLR(o, 2), schedule.LinearLR(o)])),
    (
        optim.ASGD,
        {"t0": 3, "lambd": 0.1},
        lambda o: schedule.SequentialLR(o, [schedule.LinearLR(o)] * 2, [4]),
    ),
    (optim.Adafactor, {"weight_decay": 0.1}, lambda o: schedule.StepLR(o, 5)),
    (optim.Muon, {}, lambda o: schedule.StepLR(o, 5)),
]


def build(device):
    torch.manual_seed(0)
    made = []
    for kind, settings, scheduler in SETTINGS:
        shapes = [(4, 3)] if kind is optim.Muon else [(4, 3), (3,)]
        parameters = [nn.Parameter(torch.randn(shape).to(device)) for shape in shapes]
        made.append((parameters, optimizer := kind(parameters, lr=0.01, **settings), scheduler(optimizer)))
    return made


def step(made, gradient):
    for parameters, optimizer, _ in made:
        for parameter in parameters:
            parameter.grad = (gradient if parameter.dim() == 2 else gradient[0]) + 0.1 * parameter.detach()
        optimizer.step()
        optimizer.zero_grad()


def compare(ours, theirs):
    for (parameters, optimizer, _), (expected, reference, _) in zip(ours, theirs, strict=True):
        # Muon's iteration runs in bfloat16, where one rounding is worth lr * 2**-8 a step.
        tolerance = 12 * 0.01 * 2**-8 if isinstance(optimizer, optim.Muon) else 1e-5
        saved, wanted = optimizer.state_dict(), reference.state_dict()
        assert saved["param_groups"] == wanted["param_groups"]
        try:
            assert_close((parameters, saved["state"]), (expected, wanted["state"]), tolerance)
        except AssertionError as error:
            raise AssertionError(f"{optimizer}") from error


def all_optimizers(rank):
    device = ddpx.init()
    ours, theirs = build(device), build("cpu")
    compiled = ddpx.compile(lambda gradient: step(ours, gradient), replay=True, strict=True)
    compiled(torch.ones(4, 3).to(device))
    step(theirs, torch.ones(4, 3))
    counts = Counts()
    for number in range(11):
        for _, optimizer, scheduler in ours + theirs:
            scheduler.step()
            if "weight_decay" in optimizer.defaults:
                optimizer.param_groups[0]["weight_decay"] = [0.1, 0, 1][number % 3]
        if number == 6:
            for (_, optimizer, _), (_, reference, _) in zip(ours, theirs, strict=True):
                optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
        gradient = torch.randn(4, 3)
        compiled(gradient.to(device))
        step(theirs, gradient)
    assert (counts.compiles, counts.executions) == (0, 11)
    compare(ours, theirs)


def hooks_and_wrappers():
    """A scheduler's wrapper, a saved method and hooks all reach the rule, and see the optimizer as it is."""
    weight, on_host = nn.Parameter(torch.ones(2).to(ddpx.init())), nn.Parameter(torch.ones(2))
    optimizer, plain, seen = optim.Adam([weight], lr=0.5), optim.Adam([on_host], lr=0.5), []
    schedule.StepLR(optimizer, 1)
    saved_step = optimizer.step

    def closure():
        seen.append((len(optimizer.param_groups), torch.is_grad_enabled()))
        weight.grad, on_host.grad = weight.detach().clone(), on_host.detach().clone()
        return "the loss"

    optimizer.register_step_pre_hook(lambda _, args, kwargs: seen.append(kwargs))
    optimizer.register_step_post_hook(lambda own, args, kwargs: seen.append((len(own.param_groups), kwargs)))
    with torch.no_grad():
        assert saved_step(closure=closure) == "the loss"
    assert seen == [{"closure": closure}, (1, True), (1, {"closure": closure})] and optimizer._opt_called
    plain.step()
    assert_close(weight, on_host)
    assert isinstance(optimizer.state[weight]["step"], Counter)
    assert type(plain.state[on_host]["step"]) is torch.Tensor


def optimizers_and_their_hooks(rank):
    all_optimizers(rank)
    hooks_and_wrappers()


def test_no_optimizer_or_schedule_compiles_twice_or_strays_from_torch():
    run_ranks(optimizers_and_their_hooks, 1)


def test_every_optimizer_of_torch_is_covered():
    kinds = {
        kind for _, kind in inspect.getmembers(optim, inspect.isclass) if issubclass(kind, optim.Optimizer)
    }
    assert kinds - {kind for kind, _, _ in SETTINGS} == {optim.Optimizer, optim.LBFGS, optim.SparseAdam}
