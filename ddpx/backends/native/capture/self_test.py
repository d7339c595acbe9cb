"""Compares a small step in CUDA graphs with the same step run plainly, before any graph is trusted."""

import operator

import torch
from torch import Tensor
from torch.nn import functional as F

from ddpx import trace
from ddpx.backends.native.capture.cuda_graphs import Driver, Pool, ResultBuffers
from ddpx.backends.native.capture.executable import Executable
from ddpx.backends.native.capture.recorder import Recorder
from ddpx.compile_stats import CompileStats

_CALLS = 8


class _Listener(trace.Observer):
    can_replay = True

    def prevent_replay(self, reason: str) -> None:
        raise RuntimeError(f"the test's step {reason}")


def _step(weight: Tensor, batch: Tensor) -> Tensor:
    """It draws, multiplies matrices, writes to an input, and has a host call between two graphs."""
    hidden = trace.host_call(operator.neg, F.dropout(batch @ weight, 0.5))
    weight.sub_(batch.T @ hidden.tanh(), alpha=0.1)
    return hidden.sum(0)


def _record(weight: Tensor, batch: Tensor, pool: Pool) -> tuple[Executable, list[int], dict[int, object]]:
    step = trace.Trace(weight.device.type, _Listener())
    recorder = Recorder(step, weight.device, lambda each: each.device == weight.device, str)
    step.host_call = recorder.call_on_host
    with trace.tracing(step), recorder.pushed():
        result = _step(weight, batch)
    inputs = list(map(recorder.tensors.value_of, (weight, batch)))
    recorder.tape.results = [recorder.tensors.value_of(result)]
    executable = Executable(recorder.tape, pool, CompileStats(is_rank_zero=False))
    constants = {value.number: held for value, held in recorder.tape.constants.items()}
    return executable, [each.number for each in inputs], constants


def _outcome(device: torch.device, pool: Pool | None) -> list[Tensor]:
    generator = torch.cuda.default_generators[device.index] if device.index is not None else None
    (generator or torch.default_generator).manual_seed(0)
    weight, *batches = (torch.rand(16, 16, dtype=torch.float32, device=device) for _ in range(_CALLS + 1))
    if pool is None:
        return [weight, *(_step(weight, batch) for batch in batches)]
    state = (generator or torch.default_generator).get_state()
    executable, numbers, constants = _record(weight.clone(), batches[0], pool)
    (generator or torch.default_generator).set_state(state)
    buffers, given = ResultBuffers(), (dict(zip(numbers, (weight, each), strict=True)) for each in batches)
    results = [executable.run(constants | each, buffers)[0] for each in given]
    if not pool.programs:
        raise RuntimeError("the test's step was not captured")
    return [weight, *results]


def failure(driver: Driver, device: torch.device) -> str | None:
    """Why CUDA graphs are not to be used here, if they are not. It leaves the generators as they were."""
    devices = [] if device.index is None else [device]
    try:
        with torch.random.fork_rng(devices), torch.no_grad(), torch._C._DisableAutocast():
            pairs = zip(_outcome(device, None), _outcome(device, Pool(driver)), strict=True)
            return None if all(torch.equal(*pair) for pair in pairs) else "it gave other numbers than eager"
    except Exception as error:  # Whatever this driver or this build of torch raises.
        return str(error).strip().partition("\n")[0]
