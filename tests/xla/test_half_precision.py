"""Half-precision cases in which stock torch_xla differs from eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F

# isort: split
import torch_xla

pytestmark = pytest.mark.usefixtures("corrected")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_mean_of_ones_is_one(dtype: torch.dtype) -> None:
    ones = torch.ones(1, 200_000, dtype=dtype).to("xla")
    means = torch.stack([ones.mean(), ones.mean(1)[0]])
    assert (means.dtype, means.tolist()) == (dtype, [1, 1])


def of_many_values(x, shifted):
    reduced = [shifted.var(1), shifted.std(), *torch.var_mean(x, 1), x.cumsum(1), x.softmax(1)]
    return [*reduced, *x.cummax(1), F.mse_loss(x, x * 0), F.adaptive_avg_pool2d(x.view(1, 2, 50, 100), 1)]


def test_long_reductions_in_bfloat16_round_once() -> None:
    x = (torch.rand(2, 5000) + 1).bfloat16()
    shifted = x + 100  # On the host: inside a graph, XLA would not round the sum.
    actual = of_many_values(x.to("xla"), shifted.to("xla"))
    torch_xla.sync()
    torch.testing.assert_close(
        [each.cpu() for each in actual], of_many_values(x, shifted), rtol=2**-6, atol=0
    )


def test_native_dropout_scales_its_gradient_once() -> None:
    ones = torch.ones(1000).to("xla").requires_grad_()
    output = torch.native_dropout(ones, 0.75, True)[0]
    output.sum().backward()
    torch_xla.sync()
    assert output.mean().item() == pytest.approx(1, abs=0.3)
    assert torch.equal(ones.grad.cpu(), output.cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_type_through_batch_norm_relu_and_pooling(dtype) -> None:
    x, outputs = torch.randn(4, 3, 6, 6).to(dtype), []
    for device in ("xla", "cpu"):
        layers = [torch.nn.BatchNorm2d(3).to(device), F.relu, torch.nn.MaxPool2d(2)]
        with torch.autocast(device, torch.bfloat16):
            outputs.append([layer(x.to(device)).cpu() for layer in layers])
    torch.testing.assert_close(*outputs)


def test_attention_takes_mixed_types_under_autocast() -> None:
    query, value = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 4, 8).bfloat16()
    outputs = []
    for device in ("xla", "cpu"):
        with torch.autocast(device, torch.bfloat16):
            inputs = query.to(device), query.to(device), value.to(device)
            outputs.append(F.scaled_dot_product_attention(*inputs, is_causal=True).cpu())
    torch.testing.assert_close(*outputs, rtol=0, atol=2**-5)
