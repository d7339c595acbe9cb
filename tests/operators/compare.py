"""Judge one case on the device against eager PyTorch."""

import warnings
from dataclasses import dataclass

import torch
import torch_xla
from torch.utils import _pytree as pytree

from ddpx.backends.xla.ops import corrections
from ddpx.backends.xla.runtime import lazy
from ddpx.errors import DDPXError
from tests.operators.cases import stages

# From best to worst. The last three are faults.
VERDICTS = ("not in eager", "right", "right, on the host", "refused", "raised", "wrong", "aborted")
FAULTS = VERDICTS[-3:]
# Against a result's own size plus its tensor's typical size.
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8}
_TOLERANCE = 2e-4
# How many times eager's own rounding error a result may have, where that is more.
_TIMES_EAGER = 4
# Their values are whatever the memory held.
_UNINITIALIZED = ("empty", "new_empty", "resize_", "resize_as_")
# They keep their statistics in float32, as on CUDA. On a CPU, eager rounds them to the input's type.
_WIDE_STATISTICS = (
    "native_batch_norm",
    "native_layer_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
)


@dataclass
class Outcome:
    verdict: str
    detail: str = ""


def _flat(result):
    leaves = [
        leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor | int | float | complex)
    ]
    return [torch.as_tensor(leaf).detach() for leaf in leaves]


def _in_eager(case, sample, widen):
    results = {}
    for stage, compute in stages(case, sample, "cpu", widen):
        try:
            results[stage] = [tensor.to_dense().clone() for tensor in _flat(compute())]
        except Exception:
            if stage == "value":
                break
    return results


def _matches(actual, expected, allowance):
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if actual.is_complex():  # Which part of such a number is not finite is not defined.
        same |= ~actual.isfinite() & ~expected.isfinite()
    return same | (expected.isfinite() & ((actual - expected).abs() <= allowance))


def _difference(actual, eager, exact, tolerance):
    """`exact` is eager's result in double precision, if it has one."""
    if not (eager.is_floating_point() or eager.is_complex()):
        good = actual == eager
    else:
        wide = torch.promote_types(eager.dtype, torch.float64)
        actual, eager = actual.to(wide), eager.to(wide)
        sizes = eager.abs().nan_to_num(0, 0, 0)
        typical = sizes[sizes > 0].median().nan_to_num(0)
        # A result that cancels to nearly nothing keeps the rounding error of its terms.
        allowance = tolerance * (sizes + typical.clamp(min=0.05))
        good = _matches(actual, eager, allowance)
        if exact is not None and exact.shape == eager.shape and eager.numel():
            if eager.isnan().all() and exact.isfinite().all():  # Eager itself has no answer in this type.
                return None
            own_error = (eager - exact).abs().nan_to_num(0, 0, 0).max()
            good |= _matches(actual, exact.to(wide), allowance + _TIMES_EAGER * own_error)
    if good.all():
        return None
    first = tuple((~good).nonzero()[0].tolist())
    return f"{int((~good).sum())} of {good.numel()} differ, such as {actual[first]} for {eager[first]}"


def _fault(case, actual, eager, exact, has_values):
    if len(actual) != len(eager):
        return f"{len(actual)} results for {len(eager)}"
    for position, (ours, theirs) in enumerate(zip(actual, eager, strict=True)):
        if position and case.operator in _WIDE_STATISTICS:
            ours = ours.to(theirs.dtype)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"result {position} is {ours.dtype} {[*ours.shape]} for {theirs.dtype} {[*theirs.shape]}"
        tolerance = max(_TOLERANCES.get(t, _TOLERANCE) for t in (theirs.dtype, getattr(torch, case.dtype)))
        wide = exact[position] if len(exact) == len(eager) else None
        if has_values and (difference := _difference(ours, theirs, wide, tolerance)):
            return f"result {position}: {difference}"
    return None


def _failure(stage, error):
    verdict = "refused" if isinstance(error, DDPXError) else "raised"
    return Outcome(verdict, f"{stage}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")


def _read(tensor):
    on_host = tensor.cpu()
    if (on_host.shape, on_host.dtype) != (tensor.shape, tensor.dtype):
        raise AssertionError(f"a tensor of {tensor.dtype} {[*tensor.shape]} holds {[*on_host.shape]}")
    return on_host


def _host_calls():
    counts = lazy.fallback_counts()
    return sum(counts.values()) - counts.get("aten::_local_scalar_dense", 0)


def judge(case, sample):
    """The worst outcome among the case's value, its in-place form, its gradient and its second derivative."""
    with warnings.catch_warnings(action="ignore"):
        before = torch.get_rng_state()
        eager = _in_eager(case, sample, widen=False)
        if not eager:
            return Outcome("not in eager")
        # What samplers draw is tested by its statistics, in tests/xla/test_sampling.py.
        is_random = not torch.equal(before, torch.get_rng_state())
        has_values = not is_random and not case.operator.startswith(_UNINITIALIZED)
        exact = _in_eager(case, sample, widen=True)
        host_calls, traced, outcomes, stage = _host_calls(), {}, [], "moving the inputs"
        try:
            for stage, compute in stages(case, sample, lazy.device()):
                try:
                    if stage in eager:
                        traced[stage] = _flat(compute())
                except Exception as error:
                    outcomes.append(_failure(stage, error))
                    if stage == "value":
                        break
            stage = "running the graph"
            torch_xla.sync()
            for stage, results in traced.items():
                actual = [_read(tensor) for tensor in results]
                if fault := _fault(case, actual, eager[stage], exact.get(stage, []), has_values):
                    outcomes.append(Outcome("wrong", f"{stage}: {fault}"))
            corrections.install().check_values()
        except Exception as error:
            outcomes.append(_failure(stage, error))
        outcomes.append(Outcome("right" if _host_calls() == host_calls else "right, on the host"))
    return max(outcomes, key=lambda outcome: VERDICTS.index(outcome.verdict))
