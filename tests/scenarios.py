"""Tests that share their processes, and are each reported by name."""

import functools
import traceback

import pytest

from tests.harness import run_ranks


def _run_all(rank, function, names):
    faults = {}
    for name in names:
        try:
            function(name)
        except Exception:
            faults[name] = traceback.format_exc()
    return faults


def scenarios(function, names, world_size=1, **options):
    """A test for each name, which passes if `function(name)` returns on every rank."""

    @functools.cache
    def faults_on(backend):
        return run_ranks(_run_all, world_size, function, list(names), deadline=580, **options)

    @pytest.mark.parametrize("name", names)
    def test(name, backend):
        for faults in faults_on(backend):
            assert name not in faults, faults[name]

    return test
