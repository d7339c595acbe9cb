"""Cases from torch's own table of operators, `OpInfo`, and what a device computes for one."""

import random
import warnings
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils import _pytree as pytree

with mock.patch("sys.argv", ["operators"]):  # torch parses the command line on import, and answers --help.
    from torch.testing._internal import common_methods_invocations as table
    from torch.testing._internal import common_utils

DTYPES = {
    name: getattr(torch, name) for name in ("float32", "bfloat16", "int64", "uint8", "bool", "complex64")
}
OPERATORS = {info.full_name: info for info in table.op_db}
# Any of several equal values may be picked, and gets the gradient.
_PICKING = ("topk", "kthvalue", "sort")
# The table seeds its random operators, which would hide that they draw.
table.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)


@dataclass(frozen=True)
class Case:
    operator: str
    dtype: str
    number: int

    def __str__(self):
        return f"{self.operator} {self.dtype} #{self.number}"


def pairs():
    """Each operator with each type in which eager PyTorch has it."""
    return [
        (name, label)
        for name, info in OPERATORS.items()
        for label, dtype in DTYPES.items()
        if dtype in info.supported_dtypes("cpu")
    ]


def samples(operator, dtype, most, seed):
    """Up to `most` of the table's samples, by their numbers. The seed chooses them and their values."""
    info, kind = OPERATORS[operator], DTYPES[dtype]
    has_gradient = info.supports_autograd and kind in info.supported_backward_dtypes("cpu")
    common_utils.SEED = seed
    with warnings.catch_warnings(action="ignore"):
        found = list(enumerate(info.sample_inputs("cpu", kind, requires_grad=has_gradient)))
    dense = [pair for pair in found if all(t.layout == torch.strided for t in _tensors(_arguments(pair[1])))]
    return sorted(random.Random(f"{seed} {operator} {dtype}").sample(dense, min(most, len(dense))))


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def _is_shape(value):
    return isinstance(value, torch.Size)


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _widened(dtype):
    return torch.promote_types(dtype, torch.float64) if dtype.is_floating_point or dtype.is_complex else dtype


def _placed(sample, device, widen):
    def place(value):
        if isinstance(value, torch.Tensor):
            dtype = _widened(value.dtype) if widen else value.dtype
            copy = value.detach().resolve_conj().to(dtype, memory_format=torch.contiguous_format, copy=True)
            return copy.to(device).requires_grad_(value.requires_grad)
        if isinstance(value, torch.dtype) and widen:
            return _widened(value)
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    return pytree.tree_map(place, _arguments(sample), is_leaf=_is_shape)


def _gradients(outputs, leaves, create_graph):
    outputs = [output for output in _tensors(outputs) if output.requires_grad]
    generator = torch.Generator().manual_seed(0)

    def weights(output):
        # Eighths, which every type holds exactly.
        real, imaginary = torch.randint(-8, 9, (2, *output.shape), generator=generator) / 8
        return (torch.complex(real, imaginary) if output.is_complex() else real).to(output.dtype)

    if not outputs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    cotangents = [weights(output).to(output.device) for output in outputs]
    found = torch.autograd.grad(outputs, leaves, cotangents, True, create_graph, allow_unused=True)
    return [
        torch.zeros_like(leaf) if each is None else each for leaf, each in zip(leaves, found, strict=True)
    ]


def _without_choices(name, outputs, args):
    """Leave out what is not unique: the places of equal values, and the phase of a vector."""
    if name in _PICKING:
        return outputs[0], outputs[1].new_zeros(outputs[1].shape)
    if name == "argsort":
        return args[0].flatten().sort()[0], outputs.flatten().sort()[0]
    if name in ("linalg.eigh", "qr", "linalg.qr"):
        return [output.abs() for output in outputs]
    return outputs


def stages(case, sample, device, widen=False):
    """Yield the name and the function of each thing to compare. A later one needs the earlier ones."""
    info = OPERATORS[case.operator]
    args, kwargs = _placed(sample, device, widen)
    leaves = [tensor for tensor in _tensors((args, kwargs)) if tensor.requires_grad]
    kept = {}

    def value():
        kept["outputs"] = info.op(*args, **kwargs)
        return _without_choices(case.operator, kept["outputs"], args)

    def gradient(create_graph=False):
        outputs = sample.output_process_fn_grad(_without_choices(case.operator, kept["outputs"], args))
        return _gradients(outputs, leaves, create_graph)

    def second_derivative():
        first = gradient(create_graph=True)
        return first, _gradients(first, leaves, False)

    def in_place():
        again, options = _placed(sample, device, widen)
        with torch.no_grad():
            info.inplace_variant(*again, **options)
        return again[0]

    yield "value", value
    # Eager PyTorch itself crashes on some results that integers cannot hold.
    fits = (
        not any(output.is_floating_point() for output in _tensors(kept.get("outputs")))
        or "int" not in case.dtype
    )
    if info.inplace_variant and not sample.broadcasts_input and fits:
        yield "in place", in_place
    has_ties = case.operator in _PICKING and sample.input.unique().numel() < sample.input.numel()
    if leaves and not has_ties:
        yield "gradient", gradient
        yield "second derivative", second_derivative
