"""CPU kernels for torch's variable-length attention operators, which only CUDA has.

They lie beneath the real operators, so their schemas and autograd's formulas apply. They refuse what the CUDA
kernels refuse of dtypes and layouts, and leave NaN in any token that the bounds do not cover.
"""

import contextlib
import functools
import itertools

import torch


def _weights(query, key, scale):
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1)


def _documents(fault, query, key, value, bounds, longest):
    """For each, its slice and its tensors in float32, with a key and a value for each head."""
    assert bounds.dtype == torch.int32 and bounds.is_contiguous() and bounds[0] == 0
    assert query.dtype == key.dtype == value.dtype and query.dim() == 3
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    groups = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    for start, stop in itertools.pairwise([0, len(query)] if fault == "leaks" else bounds.tolist()):
        assert 0 <= stop - start <= longest
        if stop > start:
            yield slice(start, stop), *(each[start:stop].float() for each in (query, key, value))


def _forward(fault, query, key, value, bounds, longest, scale):
    output, scale = torch.full_like(query, torch.nan), scale or query.shape[-1] ** -0.5
    with torch.autocast("cpu", enabled=False):
        for span, q, k, v in _documents(fault, query, key, value, bounds, longest):
            output[span] = torch.einsum("hqk,khd->qhd", _weights(q, k, scale), v)
    return output


def _backward(fault, gradient, query, key, value, bounds, longest, scale):
    results, scale = (
        [torch.full_like(x, torch.nan) for x in (query, key, value)],
        scale or key.shape[-1] ** -0.5,
    )
    with torch.autocast("cpu", enabled=False):
        for span, q, k, v in _documents(fault, query, key, value, bounds, longest):
            weights, incoming = _weights(q, k, scale), gradient[span].float()
            of_weights = torch.einsum("qhd,khd->hqk", incoming, v)
            of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
            results[0][span] = torch.einsum("hqk,khd->qhd", of_scores, k) * (fault != "gradients")
            for result, left, right in ((results[1], of_scores, q), (results[2], weights, incoming)):
                result[span] = (
                    torch.einsum("hqk,qhd->khd", left, right).unflatten(1, (key.shape[1], -1)).sum(2)
                )
    return tuple(results)


def _flash(fault, query, key, value, bounds, _, longest, __, dropout, is_causal, debug, *, scale=None):
    if query.dtype == torch.float32:
        raise RuntimeError("The flash kernel takes only half precision.")
    assert is_causal and not dropout and not debug
    return _forward(fault, query, key, value, bounds, longest, scale), *(torch.empty(0) for _ in range(4))


def _flash_backward(fault, gradient, query, key, value, output, sums, bounds, _, longest, *rest, scale=None):
    return _backward(fault, gradient, query, key, value, bounds, longest, scale)


def _efficient(
    fault, query, key, value, bias, bounds, _, longest, __, dropout, mask, has_sums, *, scale=None
):
    assert len(query) == 1 and query.shape == key.shape and bias is None
    assert mask == 1 and has_sums and not dropout
    output = _forward(fault, query[0], key[0], value[0], bounds, longest, scale)
    return output[None].clone(), *(torch.empty(0) for _ in range(3)), longest, longest


def _efficient_backward(
    fault, gradient, query, key, value, bias, output, bounds, _, longest, *rest, scale=None
):
    results = _backward(fault, gradient[0], query[0], key[0], value[0], bounds, longest, scale)
    return *(each[None].clone() for each in results), None


@contextlib.contextmanager
def cpu_kernels(fault=None):
    """`fault` is "absent", "leaks" between documents, or wrong "gradients"."""
    kernels = {
        "_flash_attention_forward": _flash,
        "_flash_attention_backward": _flash_backward,
        "_efficient_attention_forward": _efficient,
        "_efficient_attention_backward": _efficient_backward,
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items() if fault != "absent" else ():
            library.impl(name, functools.partial(kernel, fault), "CPU")
        yield
