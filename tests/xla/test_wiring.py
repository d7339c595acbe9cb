"""Graphs with the same operators and shapes, but other wiring, each get their own executable."""

import itertools

import pytest
import torch

import ddpx
from ddpx.backends.xla.runtime import lazy
from tests.harness import assert_close, init, run_ranks

VALUES = [torch.tensor([2.0, 3.0]), torch.tensor([5.0, 7.0])]


def wired(tensors, picks, sharing=True):
    leaves = [each.exp() for each in tensors]
    a, b, c, d = (leaves[each] if sharing else tensors[each].exp() for each in picks)
    return a / b / c - d


@pytest.mark.usefixtures("corrected")
def test_each_wiring_has_its_own_result_and_sharing_a_node_is_no_new_graph():
    tensors = [each.to("xla") for each in VALUES]
    for picks in itertools.product(range(2), repeat=4):
        assert_close(wired(tensors, picks).cpu(), wired(VALUES, picks), 1e-3)
    assert len({lazy.graph_hash([wired(tensors, (0, 1, 1, 0), each)]) for each in (True, False)}) == 1


def compiled_steps(rank):
    init()
    step, tensors = ddpx.compile(wired), [each.to("xla") for each in VALUES]
    for picks in [(0, 1, 0, 1), (0, 1, 1, 1), (0, 1, 1, 0), (0, 1, 0, 0)] * 4:
        assert_close(step(tensors, picks).cpu(), wired(VALUES, picks), 1e-3)


def test_a_compiled_step_follows_its_wiring():
    run_ranks(compiled_steps, 1)
