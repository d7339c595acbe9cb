"""The packed state of small parameters looks, and can be changed, as torch's own."""

import copy
import io

import torch
from torch import nn, optim

import ddpx
from ddpx.backends.xla.runtime import lazy
from tests.harness import Counts, assert_close, run_ranks

SHAPES = [(3, 2), (5,), ()] * 12 + [(2**14 + 1,)]


class Pair:
    """One optimizer on the device, and its twin on the CPU."""

    def __init__(self, kind, **settings):
        self.sides = []
        for device in (ddpx.init(), "cpu"):
            torch.manual_seed(0)
            parameters = [nn.Parameter(torch.randn(shape).to(device)) for shape in SHAPES]
            self.sides.append((parameters, kind(parameters, lr=0.05, **settings)))
        self._compiled = ddpx.compile(lambda resting: self._step(*self.sides[0], resting), strict=False)

    @staticmethod
    def _step(parameters, optimizer, resting):
        for number, parameter in enumerate(parameters):
            parameter.grad = None if resting and number % 7 < 2 else parameter.detach().sin()
        optimizer.step()
        optimizer.zero_grad()

    def step(self, times=1, resting=False):
        for _ in range(times):
            self._compiled(resting)
            self._step(*self.sides[1], resting)

    def on_both(self, action):
        return [action(*side) for side in self.sides]

    def compare(self):
        assert_close(*self.on_both(lambda parameters, each: (parameters, each.state_dict()["state"])))


def looks_and_changes(rank):
    pair = Pair(optim.AdamW)
    counts = Counts()
    pair.step(5)
    held = pair.on_both(lambda parameters, optimizer: optimizer.state[parameters[3]]["exp_avg"])
    made = lazy.counter("CreateXlaTensor")
    pair.step()
    assert lazy.counter("CreateXlaTensor") - made < 1.5 * len(SHAPES)  # Not the 3 of a tensor and its state.
    assert held[0].shape == held[1].shape and held[0].device.type == "xla"
    assert_close(held[0].cpu(), held[1])
    pair.compare()

    def reload(parameters, optimizer):
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    def replace(parameters, optimizer):
        optimizer.state[parameters[0]]["exp_avg"] = torch.ones(3, 2).to(parameters[0].device)

    for change in (reload, replace, lambda _, optimizer: optimizer.state.clear()):
        pair.on_both(change)
        pair.step(4)
        pair.compare()
    assert counts.compiles == 1

    def write(parameters, optimizer):
        optimizer.state[parameters[1]]["exp_avg"].view(-1)[1:].mul_(-3)
        optimizer.state[parameters[34]]["exp_avg_sq"].data = torch.ones(5).to(parameters[0].device)
        return copy.deepcopy(optimizer.state[parameters[1]]["exp_avg"])

    copies = pair.on_both(write)
    pair.step(2)
    pair.step(2, resting=True)
    pair.step(2)
    pair.compare()
    assert_close(*copies)


def momentum_turned_on(rank):
    pair = Pair(optim.RMSprop)
    pair.step(4)
    pair.on_both(lambda _, optimizer: optimizer.param_groups[0].update(momentum=0.5))
    for parameter in pair.sides[1][0]:
        pair.sides[1][1].state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    pair.step(2)
    assert_close(*pair.on_both(lambda parameters, _: parameters))


def test_packed_state_can_be_read_written_replaced_and_saved():
    run_ranks(looks_and_changes, 1)


def test_state_that_is_born_later_joins_its_pack():
    run_ranks(momentum_turned_on, 1)
