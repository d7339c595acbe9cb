"""Every operator of torch's own table, with its gradient: plain, recorded, and replayed on other values.

This finds the operators whose formula changes under a dispatch mode, and those that read memory unseen.
Run it as `python -m tests.native.operators`.
"""

import collections
import gc
import logging
import sys
import warnings

import torch
from torch.utils import _pytree as pytree

import ddpx
from ddpx import trace
from tests.operators import cases

# The recorder is under test here, and the table's own Python is not.
__replay_scope__ = "trusted"

_SAMPLES, _DTYPES = 4, ("float32", "int64", "complex64")
# Their results are uninitialized, or they crash on values outside the table's.
_LEFT_OUT = ("empty", "new_empty", "resize", "max_unpool", "ldl_solve", "lu_", "_segment", "multi_margin")
_LEFT_OUT += ("multilabel_margin", "_unsafe", "as_strided", "jiterator")


def _other(tensor):
    """Valid values that differ: indexes in another order, and other numbers of the same sign."""
    values = tensor.detach()
    if values.is_floating_point() or values.is_complex():
        changed = values * 0.75
    else:
        changed = values.flip(list(range(values.dim()))[-1:])
    return torch.empty_like(values).copy_(changed).requires_grad_(tensor.requires_grad)


def _same(one, other):
    if not isinstance(one, torch.Tensor):
        return one == other or one != one
    kinds = [(each.shape, each.dtype) for each in (one, other)]
    return kinds[0] == kinds[1] and bool(((one == other) | (one.isnan() & other.isnan())).all())


def judge(name, sample):
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs), cases._is_shape)
    first = [each.detach().clone().requires_grad_(each.requires_grad) for each in cases._tensors(leaves)]
    operator, replays = cases.OPERATORS[name].op, []

    def compute(tensors):
        tensors = [each.detach().requires_grad_(flag) for each, flag in zip(tensors, flags, strict=True)]
        given = iter(tensors)
        args, kwargs = structure.unflatten(
            [next(given) if torch.is_tensor(each) else each for each in leaves]
        )
        outputs = pytree.tree_leaves(operator(*args, **kwargs))
        losses = [(each * each.conj()).real.sum() for each in cases._tensors(outputs) if each.requires_grad]
        wanted = [each for each in tensors if each.requires_grad]
        gradients = torch.autograd.grad(losses, wanted, allow_unused=True) if losses else ()
        return [each.detach() if torch.is_tensor(each) else each for each in (*outputs, *gradients)]

    def step(tensors):
        trace.on_replay(lambda: replays.append(None))
        with (trace.current() or trace.Trace("cpu")).observer.unobserved():
            return compute(tensors)

    flags, outcomes = [each.requires_grad for each in first], []
    for function in (step, ddpx.compile(step)):
        torch.default_generator.manual_seed(0)
        batches = [first, first, list(map(_other, first))]
        try:
            outcomes.append([function([each.detach().clone() for each in batch]) for batch in batches])
        except Exception as error:
            return "skipped" if function is step else f"raised {error!r}"
    verdicts = ("recorded differently", "recorded differently", "replayed differently")
    for verdict, plain, ours in zip(verdicts, *outcomes, strict=True):
        if cases._tensors(plain) and any(each.layout != torch.strided for each in cases._tensors(plain)):
            return "skipped"
        if len(plain) != len(ours) or not all(map(_same, plain, ours)):
            return verdict
    return "replayed" if replays else "not replayed"


def sweep(names):
    """The count of each verdict, and the cases that are wrong."""
    ddpx.init("cpu", backend="native")
    logging.getLogger("ddpx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    gc.collect()
    gc.freeze()
    counts, wrong = collections.Counter(), []
    for name, dtype in cases.pairs():
        is_chosen = name in names if names else not any(each in name for each in _LEFT_OUT)
        for number, sample in (
            cases.samples(name, dtype, _SAMPLES, 0) if is_chosen and dtype in _DTYPES else ()
        ):
            counts[verdict := judge(name, sample)] += 1
            if verdict not in ("replayed", "not replayed", "skipped"):
                wrong.append(f"{name} {dtype} #{number}: {verdict}")
                print(wrong[-1], flush=True)
    return counts, wrong


if __name__ == "__main__":
    counts, wrong = sweep(sys.argv[1:])
    print(dict(counts))
    sys.exit(bool(wrong))
