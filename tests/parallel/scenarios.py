"""Runs many scenarios in one pair of processes, and reports each by name."""

import functools
import traceback

import torch

import ddpx
from tests.harness import run_ranks


def _run_all(rank, scenarios):
    faults = {}
    for scenario in scenarios:
        torch.manual_seed(0)
        try:
            with torch.enable_grad():
                scenario(rank, ddpx.init())
        except BaseException:
            faults[scenario] = traceback.format_exc()
    return faults


@functools.cache
def _faults(scenarios, backend):
    return run_ranks(_run_all, 2, scenarios, deadline=400)


def assert_passes(scenario, among, backend):
    """Each of `among` is called with the rank and the device."""
    for faults in _faults(tuple(among), backend):
        assert not faults.get(scenario), faults[scenario]
