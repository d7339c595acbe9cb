"""Rank 1 of two goes wrong in the middle of a run. Rank 0 must end by itself, with an error that names it."""

import os
import re
import signal

import lightning as L
import torch
import torch.distributed as dist

from benchmarks.gpu.backends import require_kind
from benchmarks.gpu.session import FAIL, PASS
from tests.gpu.training import Model, fit, trainer_for

# Late enough for the step to be replayed, and for its sequence of calls to have repeated.
_FAULT_AT = 5
MARK = "Rank 1 goes wrong now."


class _Faulty(L.Callback):
    def __init__(self, kind, fault):
        self.kind, self.fault = kind, fault

    def on_train_batch_end(self, trainer, module, *_):
        require_kind(module.device, self.kind)
        is_culprit = trainer.global_step == _FAULT_AT and trainer.global_rank == 1
        if is_culprit:
            print(MARK, flush=True)
        self.fault(module.device, is_culprit)


def _die(device, is_culprit):
    if is_culprit:
        os.kill(os.getpid(), signal.SIGKILL)


def _skip_a_call(device, is_culprit):
    if not is_culprit:
        dist.all_reduce(torch.ones(3).to(device))


def _run(setup, fault):
    fit(setup, trainer_for(setup, callbacks=[_Faulty(setup.kind, fault)]), Model())


def rank_dies(setup):
    _run(setup, _die)


def rank_skips(setup):
    _run(setup, _skip_a_call)


def judge(outcome):
    first, culprit = outcome.exits
    if outcome.has_hung or MARK not in culprit.log:
        return FAIL, outcome.fault() or "rank 1 never went wrong"
    # Where a rank is stuck in its device, ddpx prints the error and exits without raising it.
    named = re.search(r"DDPXError: (.*\brank 1\b.*)", first.error or first.log, re.DOTALL)
    if first.code != 1 or not named:
        return FAIL, f"rank 0 did not name rank 1: {first.fault() or 'it ended without an error'}"
    return PASS, f"rank 0 ended with: {named[1]}"
