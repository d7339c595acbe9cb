"""Each kernel against eager PyTorch. A family's cases share one graph, and so one compile."""

import copy
import itertools
import random
from collections.abc import Iterator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ddpx  # noqa: F401  Loads libpython for torch_xla.

# isort: split
import torch_xla
from torch_xla.utils.checkpoint import checkpoint

from ddpx.backends.xla import cpu_kernels
from ddpx.backends.xla.cpu_kernels import blas
from tests.xla.against_eager import Case, case, check, kernels_in


@pytest.fixture(autouse=True)
def kernels(corrected, monkeypatch) -> Iterator[None]:
    monkeypatch.setattr(cpu_kernels.call, "_FEWEST_ELEMENTS", 0)
    cpu_kernels.kernels.keep()
    yield
    cpu_kernels.kernels.undo()


DIRECT, UNFOLDED = "convolution._run_forward", "unfolded.run_forward"
CONVOLUTIONS = [
    case(DIRECT, F.conv2d, (2, 3, 9, 8), (4, 3, 3, 2), (4,), stride=(2, 1), padding=(1, 2)),
    case(UNFOLDED, F.conv2d, (1, 32, 3, 4), (24, 32, 3, 3), (24,), padding=1),
    case(DIRECT, F.conv2d, (3, 32, 31, 30), (4, 32, 3, 3), padding=1),  # In chunks.
    case(UNFOLDED, F.conv2d, (2, 3, 5, 4), (6, 3, 1, 1), (6,)),
    case(DIRECT, F.conv2d, (2, 8, 9, 10), (8, 1, 5, 7), groups=8, stride=(1, 2), padding=(2, 1)),
    case(DIRECT, F.conv2d, (2, 4, 9, 9), (6, 2, 3, 3), groups=2, dilation=2),
    case(DIRECT, F.conv2d, (2, 4, 6, 6), (4, 1, 3, 3), (4,), groups=4, padding="same"),
    case(DIRECT, F.conv2d, torch.randn(3, 9, 9), (2, 3, 3, 3), (2,)),
    case(DIRECT, F.conv2d, (2, 3, 9, 9), torch.randn(2, 3, 2, 2)),
    case(DIRECT, F.conv1d, (2, 3, 31), (4, 3, 5), (4,), stride=2, padding=3, dilation=2),
    case(DIRECT, F.conv3d, (2, 2, 5, 6, 7), (3, 2, 2, 3, 2), (3,), stride=(1, 2, 1), padding=1),
    case(DIRECT, F.conv_transpose1d, (2, 4, 7), (4, 3, 3), (3,), stride=3, output_padding=2),
    case(
        DIRECT,
        F.conv_transpose2d,
        (2, 4, 5, 4),
        (4, 3, 3, 2),
        (6,),
        stride=2,
        padding=1,
        groups=2,
        dilation=2,
    ),
    case(DIRECT, F.conv_transpose3d, (1, 2, 3, 4, 3), (2, 3, 2, 2, 3), stride=2, output_padding=1),
    case(UNFOLDED, F.conv2d, (4, 3, 1, 1), (8, 3, 3, 3), padding=1),
    case(UNFOLDED, F.conv2d, (4, 32, 2, 2), (8, 32, 3, 5), (8,), stride=2, padding=(1, 2)),
    case(UNFOLDED, F.conv2d, (4, 3, 4, 4), torch.randn(8, 3, 1, 1), stride=2),
    case(UNFOLDED, F.conv3d, (1, 32, 2, 3, 1), (8, 32, 3, 2, 3), (8,), padding=(1, 0, 1)),
]


def test_convolutions() -> None:
    check(CONVOLUTIONS)


def test_unfolded_convolutions_of_random_geometry() -> None:
    cases = []
    while len(cases) < 40:
        size, taps, stride, dilation, padding = torch.randint(1, 5, (5,)).tolist()
        if size + 2 * (padding - 1) > dilation * (taps - 1):
            options = {"stride": stride, "dilation": dilation, "padding": padding - 1}
            cases.append(case(UNFOLDED, F.conv1d, (2, 32, size), (40, 32, taps), (40,), **options))
    check(cases)


MAXIMUM, AVERAGE = "pooling._run_max_backward", "pooling._run_average_backward"
POOLS = [
    case(MAXIMUM, F.max_pool2d, (2, 8, 9, 8), kernel_size=3, stride=2, padding=1),
    case(AVERAGE, F.avg_pool2d, (2, 3, 9, 8), 3, 2, 1, True, False),
    case(MAXIMUM, lambda x: F.max_pool2d(x.round() + (x - x.detach()), 2), (2, 8, 6, 6)),  # Ties.
    case(MAXIMUM, F.max_pool2d, (3, 9, 8), kernel_size=(3, 2), dilation=2, ceil_mode=True),
    case(MAXIMUM, F.max_pool1d, (2, 3, 11), kernel_size=3, stride=2),
    case(MAXIMUM, F.max_pool3d, (2, 2, 5, 6, 7), kernel_size=2, stride=(1, 2, 3), padding=1),
    case(AVERAGE, F.avg_pool1d, (2, 3, 11), 2),
    case(AVERAGE, F.avg_pool2d, (3, 6, 6), kernel_size=2, divisor_override=3),
    case(AVERAGE, F.avg_pool3d, (2, 2, 5, 6, 7), kernel_size=3, stride=2, padding=1),
]


def test_pooling() -> None:
    check(POOLS)


def test_resampling() -> None:
    kernel, line, image, volume = "resampling._run", (2, 2, 5), (2, 3, 5, 4), (1, 2, 3, 4, 5)
    cases = [case(kernel, F.interpolate, shape, scale_factor=2) for shape in (line, image, volume)]
    for shape, mode in ((line, "linear"), (image, "bilinear"), (image, "bicubic"), (volume, "trilinear")):
        cases.append(case(kernel, F.interpolate, shape, size=7, mode=mode))
    cases += [
        case(kernel, F.adaptive_avg_pool2d, image, 3),
        case(kernel, F.adaptive_avg_pool3d, volume, 2),
        case(kernel, F.unfold, image, 2, padding=1),
    ]
    check(cases)


LINEAR, PRODUCT = "matmul._run_linear", "matmul._run_product"
PRODUCTS = [
    case(LINEAR, F.linear, (4, 32, 130), (140, 130), (140,)),
    case(PRODUCT, torch.addmm, (140,), (128, 130), (130, 140)),
    case(LINEAR, lambda x: F.linear(x, x), (130, 140)),
    case(LINEAR, F.linear, torch.randn(128, 130), (140, 130)),
    case(LINEAR, F.linear, (128, 130), torch.randn(140, 130), (140,)),
    case(PRODUCT, torch.matmul, (128, 130), (130, 140)),
    case(PRODUCT, lambda a, b: a.t() @ b.t(), (130, 128), (140, 130)),
    case(LINEAR, F.linear, (16, 8), (17_000, 8)),  # In strips.
    case(PRODUCT, torch.matmul, (2, 4, 64, 65), (2, 4, 65, 66)),
    case(LINEAR, lambda x, frozen: (y := 2 * x).add_(F.linear(y, frozen)), (128, 130), torch.randn(130, 130)),
    case(None, F.linear, (4, 5), (6, 5), (6,)),
]


def test_matrix_products() -> None:
    check(PRODUCTS)


def attention_cases(kernel: str, keys: int) -> list[Case]:
    shapes = (2, 3, 5, 8), (2, 3, keys, 8), (2, 3, keys, 8)
    visible = torch.rand(2, 1, 5, keys) < 0.7
    visible[0, 0, 1] = False
    return [
        case(kernel, F.scaled_dot_product_attention, *shapes, is_causal=True),
        case(kernel, F.scaled_dot_product_attention, *shapes, visible, scale=0.5),
        case(kernel, F.scaled_dot_product_attention, *shapes, torch.randn(5, keys)),
        case(kernel, F.scaled_dot_product_attention, *shapes, torch.randn(3, 1, keys)),
        case(kernel, lambda x: F.scaled_dot_product_attention(x, x, x), shapes[1]),
    ]


SHORT = attention_cases("attention._run_short", 7)
FLASH = attention_cases("attention._run_flash", 130)


def test_attention() -> None:
    learned_mask = case(None, F.scaled_dot_product_attention, *[(1, 2, 4, 8)] * 3, (4, 4))
    check([*SHORT, *FLASH, learned_mask])


LAYER, GROUP, BATCH = "norms._run_layer", "norms._run_group", "batch_norm._run_statistics"
NORMS = [
    case(LAYER, F.layer_norm, (3, 4, 10), [10], (10,), (10,)),
    case(GROUP, F.group_norm, (2, 6, 3, 4), 3, (6,), (6,)),
    case(BATCH, F.batch_norm, (4, 3, 5, 5), None, None, (3,), (3,), training=True),
    case(LAYER, F.layer_norm, (3, 4, 10), [4, 10], eps=0.1),
    case(LAYER, F.layer_norm, torch.randn(3, 10), [10], (10,)),
    case(GROUP, F.group_norm, (4, 6, 5), 2),
    case(GROUP, F.group_norm, torch.randn(4, 6), 2, (6,), (6,)),
    case(BATCH, F.batch_norm, (4, 3, 2, 2), None, None, (3,), (3,), training=True),
    case(BATCH, F.batch_norm, (6, 3), None, None, training=True, eps=0.1),
    case(GROUP, F.instance_norm, (2, 3, 7), None, None, (3,), (3,)),
    case(BATCH, F.batch_norm, (6, 3, 10, 7), None, None, (3,), training=True),  # Rows are folded.
]


def test_norms() -> None:
    check(NORMS)


LABELS = torch.arange(128) % 50
LOSSES = [
    case("softmax._run_backward", torch.softmax, (4, 64, 128), 1),
    case("softmax._run_loss_backward", F.cross_entropy, (128, 256), LABELS, ignore_index=3),
    case("softmax._run_loss_backward", F.cross_entropy, (128, 256), LABELS, torch.rand(256)),
    case("softmax._run_loss_backward", F.cross_entropy, (128, 256), LABELS, reduction="none"),
    case("softmax._run_loss_backward", F.cross_entropy, (128, 256), LABELS, reduction="sum"),
]


def test_softmax_and_losses() -> None:
    check(LOSSES)


@pytest.mark.parametrize("by_onednn", [True, False])
def test_products_of_any_layout_by_either_library(by_onednn, monkeypatch) -> None:
    if not by_onednn:
        monkeypatch.setattr(blas, "_onednn", lambda: None)
    elif blas._onednn() is None:
        pytest.skip("oneDNN multiplies only on processors with AVX-512 that are not Intel's")
    layouts = [torch.clone, lambda x: x.mT.contiguous().mT, lambda x: torch.cat([x, x], -1)[..., ::2]]
    sizes = itertools.product([(), (1,), (3,)], *[(1, 2, 37)] * 3, layouts, layouts)
    for batch, rows, inner, columns, first, second in sizes:
        left, right = first(torch.randn(*batch, rows, inner)), second(torch.randn(*batch, inner, columns))
        exact, out = left.double() @ right.double(), torch.full((*batch, rows, columns), torch.nan)
        torch.testing.assert_close(blas.multiply(left, right, out), exact.float())
        if not batch:
            blas.multiply_and_add(left, right, bias := torch.randn(columns), out)
            torch.testing.assert_close(out, (exact + bias).float())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        blas.multiply(torch.ones(4, 5), torch.ones(6, 4), torch.ones(4, 4))


def recurrent(kind, x, *states, **options):
    """Its inputs are the sequence, the first states and the weights. Its result joins all outputs."""
    layer = kind(3, 4, **options)
    shapes = {name: tuple(weight.shape) for name, weight in layer.named_parameters()}

    def run(x, *rest):
        first = rest[: len(states)]
        hidden = (first if kind is nn.LSTM else first[0],) if states else ()
        weights = dict(zip(shapes, rest[len(states) :], strict=True))
        outputs = torch.func.functional_call(layer, weights, (x, *hidden))
        return torch.cat([output.flatten() for output in torch.utils._pytree.tree_leaves(outputs)])

    return case("recurrent._run_backward", run, x, *states, *shapes.values())


RECURRENT = [
    recurrent(nn.LSTM, (3, 2, 3), (1, 2, 4), (1, 2, 4)),
    recurrent(nn.LSTM, torch.randn(2, 5, 3), num_layers=2, bidirectional=True, batch_first=True),
    recurrent(nn.LSTM, (5, 2, 3), (2, 2, 2), torch.randn(2, 2, 4), num_layers=2, proj_size=2, bias=False),
    recurrent(nn.GRU, (5, 2, 3), (4, 2, 4), num_layers=2, bidirectional=True),
    recurrent(nn.RNN, (5, 3), nonlinearity="relu"),
    recurrent(nn.RNN, (2, 3, 3), batch_first=True),
]


def test_recurrent_layers() -> None:
    check(RECURRENT)
    x, layer = torch.randn(5, 2, 3).to("xla"), nn.GRU(3, 4, 2, dropout=0.5).to("xla")
    assert not torch.equal(layer(x)[0].cpu(), layer(x)[0].cpu())
    assert torch.equal(layer.eval()(x)[0].cpu(), layer(x)[0].cpu())
    with torch.autocast("xla", torch.bfloat16):
        assert layer(x)[0].dtype == torch.bfloat16


ONE_OF_EACH = [*CONVOLUTIONS[:2], *POOLS[:2], *PRODUCTS[:2], SHORT[0], FLASH[0], *NORMS[:3], LOSSES[0]]
ONE_OF_EACH += RECURRENT[:1]


def test_float64() -> None:
    check(ONE_OF_EACH, torch.float64)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_with_and_without_instructions_for_it(monkeypatch, has_instructions) -> None:
    """ATen's bfloat16 kernels run on any processor, if slowly."""
    for family in (cpu_kernels.attention, cpu_kernels.convolution, cpu_kernels.matmul):
        monkeypatch.setattr(family, "multiplies_in", lambda dtype: has_instructions)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_instructions)
    cases = [*CONVOLUTIONS[3:5], *ONE_OF_EACH]
    if has_instructions:
        instead = {id(CONVOLUTIONS[1]): DIRECT}  # Unfolding would round its sums to bfloat16.
        cases = [Case(instead.get(id(each), each.kernel), each.function, each.inputs) for each in cases]
        # ATen's attention rounds its weights then, by the processor's own code. Eager has that very kernel.
        attention = [each for each in cases if each.kernel == FLASH[0].kernel]
        cases = [each for each in cases if each.kernel != FLASH[0].kernel]
        check(attention, torch.bfloat16, against_same_dtype=True)
    check(cases, torch.bfloat16)
    x = torch.zeros(130, 130, dtype=torch.bfloat16, device="xla")
    assert ("f32[" not in torch_xla._XLAC._get_xla_tensors_hlo([F.linear(x, x)])) == has_instructions


def as_maps(function):
    """`function`, on the result of a convolution."""
    return lambda x, weight, *rest: function(F.conv2d(x, weight), *rest)


def test_operators_on_feature_maps() -> None:
    activations = (F.relu, F.relu6, F.hardswish, F.hardsigmoid, F.silu, F.gelu, F.leaky_relu, torch.sigmoid)
    functions = [
        *((each,) for each in activations),
        (lambda x, y, z: torch.add(y * x - 1, z, alpha=2) / 3, (4, 1, 1), (5,)),
        (lambda x, y: x + y, (3, 1, 1, 1, 1)),
        (lambda x: x * x.mean((2, 3), keepdim=True).sigmoid() + x.sum((0, -1)).sum(),),
        (lambda x, y: torch.cat([x, y, x[:, 1:3]], 1)[:, :, 1::2], (2, 3, 6, 5)),
        (lambda x: F.pad(x, (1, -1, 0, 2), value=3.0),),
        (lambda x: F.pad(x, (0, 0, 0, 0, 1, 0)),),
        *((lambda x, mode=mode: F.pad(x, (1, 2, 0, 1), mode),) for mode in ("reflect", "replicate")),
        (lambda x: x[:, :, :1].squeeze(2).unsqueeze(2).squeeze(2) * x.squeeze(2).unsqueeze(2).sum(),),
        (lambda x: F.adaptive_avg_pool2d(F.interpolate(x, scale_factor=2, mode="bilinear"), 5),),
        (lambda x: F.instance_norm(x + 10).mul_(2),),
    ]
    check(
        [case(DIRECT, as_maps(function), (2, 3, 7, 6), (4, 3, 2, 2), *rest) for function, *rest in functions]
    )
    maps = F.conv2d(torch.zeros(2, 3, 7, 6, device="xla"), torch.zeros(4, 3, 2, 2, device="xla"))
    with pytest.raises(RuntimeError, match="dimension 3"):
        maps + torch.zeros(7, device="xla")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_models_gradients_are_clipped_by_two_kernels(dtype: torch.dtype) -> None:
    shapes = [(), (200, 100), *((size, 3) for size in range(1, 10))]
    gradients, results = [torch.randn(shape).to(dtype) for shape in shapes], {}
    for device in ("cpu", "xla"):
        parameters = [torch.zeros_like(each, device=device) for each in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.to(device, copy=True)
        results[device] = [nn.utils.clip_grad_norm_(parameters, 0.5), *(each.grad for each in parameters)]
    assert kernels_in(results["xla"]) == {"tensor_lists._run_norms", "tensor_lists._run_scaled"}
    torch_xla.sync()
    torch.testing.assert_close(results["xla"], results["cpu"], check_device=False)


def test_a_split_into_many_parts() -> None:
    def parts(flat: Tensor, sizes: list[int]) -> Tensor:
        return torch.cat([number * each for number, each in enumerate(flat.split(sizes), 1)])

    sizes = [3, 0, 2**14 + 1, *range(1, 9)]
    many = case("tensor_lists._run_split", parts, (sum(sizes),), sizes=sizes)
    check([many, case(None, parts, (5,), sizes=[2, 3])])


def test_an_in_place_activation_that_has_passed_still_refuses_what_torch_does() -> None:
    for _ in range(2):
        assert F.leaky_relu_(torch.tensor([-4.0, 1.0], device="xla"), 0.5).tolist() == [-2, 1]
    with pytest.raises(ValueError, match="cannot be safely cast"):
        F.leaky_relu_(torch.ones(2, dtype=torch.int32, device="xla"), 0.5)


def test_second_derivatives() -> None:
    def squared(item: Case) -> Case:
        return Case(item.kernel, lambda *inputs: item.function(*inputs).square(), item.inputs)

    cases = [*CONVOLUTIONS[:2], *POOLS[:2], PRODUCTS[0], PRODUCTS[2], SHORT[4], *NORMS[:3], LOSSES[1]]
    check([squared(item) for item in (*cases, RECURRENT[0])], order=2)


def test_an_unchanged_transformer_layer_uses_the_kernels_under_checkpointing() -> None:
    eager = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    layer, x, grad = copy.deepcopy(eager).to("xla"), torch.randn(16, 32, 64), torch.randn(16, 32, 64)
    eager(x).backward(grad)
    checkpoint(layer, x.to("xla").requires_grad_()).backward(grad.to("xla"))
    grads = [parameter.grad for parameter in layer.parameters()]
    assert {LINEAR, LAYER, "attention._run_short_backward"} <= kernels_in(grads)
    torch_xla.sync()
    for ours, theirs in zip(grads, eager.parameters(), strict=True):
        torch.testing.assert_close(
            ours.cpu(), theirs.grad, rtol=0, atol=1e-5 * theirs.grad.abs().max().item()
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_follows_the_xla_seed_and_its_probability(dtype: torch.dtype) -> None:
    ones = torch.ones(100_001, dtype=dtype).to("xla")

    def dropped() -> Tensor:
        outputs = [F.dropout(ones, 0.1), F.dropout(ones, 0.1)]
        assert kernels_in(outputs) == {"dropout._run"}
        torch_xla.sync()
        return torch.stack([output.cpu() == 0 for output in outputs])

    torch_xla.manual_seed(7)
    first, second = dropped(), dropped()
    torch_xla.manual_seed(7)
    assert torch.equal(dropped(), first)
    # Five standard deviations, for the rate and for the independence of calls and of steps.
    assert first.float().mean().item() == pytest.approx(0.1, abs=0.0034)
    assert (first[0] & first[1]).float().mean().item() == pytest.approx(0.01, abs=0.0016)
    assert (first[0] & second[0]).float().mean().item() == pytest.approx(0.01, abs=0.0016)


def test_function_transforms_and_dispatch_modes_see_ordinary_operators() -> None:
    from torch.utils.flop_counter import FlopCounterMode

    x, weight = torch.randn(128, 130), torch.randn(140, 130)
    with FlopCounterMode(display=False) as counter:
        F.linear(x.to("xla"), weight.to("xla"))
    assert counter.get_total_flops() == 2 * 128 * 130 * 140
    gradient = torch.func.grad(lambda weight, x: F.linear(x, weight).sum())
    torch.testing.assert_close(
        gradient(weight.to("xla"), x.to("xla")).cpu(), gradient(weight, x), rtol=0, atol=1e-4
    )


def test_mismatched_shapes_are_refused_while_tracing() -> None:
    x = torch.zeros(128, 130, device="xla")
    with pytest.raises(RuntimeError, match="normalized_shape"):
        F.layer_norm(x, [128])
    with pytest.raises(RuntimeError, match="channels"):
        F.conv1d(x, torch.zeros(4, 3, 2, device="xla"))


def test_the_switch_can_be_thrown_repeatedly() -> None:
    x = torch.zeros(1, 1, 4, 4, device="xla")
    for _ in range(2):
        with cpu_kernels.without_kernels.applied():
            assert not kernels_in([F.max_pool2d(x, 2)])
        assert kernels_in([F.max_pool2d(x, 2)]) == {"pooling._run_max"}


def maps_of_random_geometry(pick) -> Case:
    """A size of 1 makes a tensor's layout ambiguous, and ATen chooses its kernels by the layout."""
    dims, groups, taps = pick([1, 2, 2, 3]), pick([1, 1, 2]), pick([1, 2, 3, 5])
    inputs, outputs = groups * pick([1, 1, 3, 32]), groups * pick([1, 1, 4, 24])
    x = (pick([1, 2]), inputs, *(pick([1, 2, 6]) for _ in range(dims)))
    options = {"stride": pick([1, 2]), "padding": taps // 2, "groups": groups}
    convolve = partial(getattr(F, f"conv{dims}d"), **options)
    after = pick(
        [
            partial(getattr(F, f"max_pool{dims}d"), kernel_size=3, stride=2, padding=1),
            partial(getattr(F, f"avg_pool{dims}d"), kernel_size=2, padding=1) if dims < 3 else F.silu,
            partial(F.interpolate, scale_factor=2),
            partial(F.pad, pad=(1, 0) * dims, mode="replicate"),
            lambda maps: maps * maps.mean(-1, keepdim=True),
        ]
    )
    weight = (outputs, inputs // groups, *[taps] * dims)
    return case("convolution._run_backward", lambda *given: after(convolve(*given)), x, weight, (outputs,))


def test_feature_maps_of_random_geometry() -> None:
    pick = random.Random(0).choice
    check([maps_of_random_geometry(pick) for _ in range(40)])
