"""The loss and the attention that let a language model fit give what torch's own do."""

import functools

import pytest
import torch
import torch.nn.functional as F

import ddpx
from tests.harness import Counts, assert_close, compiled, init, is_xla, run_ranks


def with_gradients(function, tensors, device):
    leaves = [each.detach().to(device).requires_grad_(each.is_floating_point()) for each in tensors]

    def step(*given):
        result = function(*given)
        wanted = [each for each in given if each.requires_grad]
        return result.detach(), torch.autograd.grad(result.sin().sum(), wanted)

    return compiled(step)(*leaves) if device != "cpu" else step(*leaves)


def chunked_loss(rank):
    device = init()
    torch.manual_seed(0)
    labels = torch.randint(11, (2, 5))
    labels[0, :4] = -100
    tensors = torch.randn(2, 5, 6), torch.randn(11, 6), labels, torch.randn(11)
    for options in ({}, {"reduction": "sum", "label_smoothing": 0.1}):

        def whole(hidden, weight, target, bias, options=options):
            return F.cross_entropy(F.linear(hidden, weight, bias).flatten(0, 1), target.flatten(), **options)

        counts, chunked = Counts(), functools.partial(ddpx.linear_cross_entropy, chunk_size=4, **options)
        assert_close(with_gradients(chunked, tensors, device), with_gradients(whole, tensors, "cpu"))
        assert counts.executions == is_xla()
    with pytest.raises(ddpx.DDPXError, match=r"target must be class indexes of shape \(2, 5\)"):
        ddpx.linear_cross_entropy(tensors[0], tensors[1], labels.T)


@pytest.mark.contract
def test_the_chunked_loss_is_cross_entropy():
    run_ranks(chunked_loss, 1)


def blockwise_attention(rank):
    from ddpx.backends.xla.ops import attention

    device = init()
    torch.manual_seed(0)
    attention.QUERIES_AT_A_TIME, blocks, block = 3, [], attention._block
    attention._block = lambda start, *rest: blocks.append(start) or block(start, *rest)
    query, key, value = torch.randn(2, 4, 7, 5), torch.randn(2, 2, 8, 5), torch.randn(2, 2, 8, 3)
    mask = torch.rand(2, 1, 7, 8) > 0.4
    mask[0, 0, 4] = False
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    with attention.blockwise.applied():
        for function, more in [(functools.partial(attend, is_causal=True, scale=0.3), []), (attend, [mask])]:
            tensors = [query, key, value, *more]
            assert_close(with_gradients(function, tensors, device), with_gradients(function, tensors, "cpu"))
        assert blocks == [0, 3, 6] * 4

        # The result is linear in the values, so their gradient gives it back if both passes drop alike.
        def dropping(*tensors):
            result = attend(*tensors, dropout_p=0.5).sum()
            return result.detach(), (torch.autograd.grad(result, tensors[2])[0] * tensors[2].detach()).sum()

        step = ddpx.compile(dropping)
        tensors = query.to(device), key.to(device), value.to(device).requires_grad_()
        results = torch.tensor([[each.item() for each in step(*tensors)] for _ in range(5)])
    assert_close(results[:, 0], results[:, 1], 1e-4)
    assert len(results[:, 0].unique()) == 5


def test_blockwise_attention_is_torchs():
    run_ranks(blockwise_attention, 1)
