"""Cases in which stock torch_xla differs from eager PyTorch. The CPU kernels are off, as on a TPU."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import ddpx

# isort: split
import torch_xla

from ddpx.backends.xla import cpu_kernels
from ddpx.backends.xla.runtime import lazy
from tests.devices import fakes
from tests.harness import assert_close, run_ranks
from tests.xla.against_eager import case, check

pytestmark = pytest.mark.usefixtures("corrected")


def test_activation_gradients() -> None:
    points = torch.tensor([-7, -3, -1, -0.25, 0, 0.5, 1, 3, 6, 7])
    functions = [
        F.elu,
        F.selu,
        nn.SELU(inplace=True),
        nn.CELU(0.5),
        nn.ELU(inplace=True),
        F.relu6,
        F.hardtanh,
        F.hardswish,
        F.hardsigmoid,
        F.glu,
    ]
    check([case(None, lambda x, at, f=f: f(x - x.detach() + at), (10,), points) for f in functions])


def test_batch_norm_gradients_in_training_and_frozen() -> None:
    statistics = torch.randn(3), torch.rand(3) + 0.5
    cases = [
        case(None, F.batch_norm, (4, 3, 2, 2), None, None, (3,), (3,), training=True),
        case(None, F.batch_norm, (4, 3, 2, 2), *statistics, (3,), (3,)),
        case(None, F.batch_norm, (4, 3), *statistics),
    ]
    check(cases)
    check(cases[:2], torch.bfloat16)


def test_norms_of_values_far_from_zero() -> None:
    # Quarters and a power-of-two count keep the mean exact, so any error is the variance's.
    far = torch.randint(-8, 8, (4, 4, 8)) / 4 + 3000
    norms = [
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.layer_norm(x, [8]),
        lambda x: F.group_norm(x, 2),
    ]
    check([case(None, lambda x, at, f=f: f(x - x.detach() + at), (4, 4, 8), far) for f in norms])


@pytest.mark.parametrize("kernels", [False, True], ids=["xla", "cpu kernels"])
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "bf16-true"])
def test_batch_norm_keeps_eager_running_statistics(precision: str, kernels: bool, request) -> None:
    if kernels:
        cpu_kernels.kernels.keep()
        request.addfinalizer(cpu_kernels.kernels.undo)
    dtype = torch.bfloat16 if precision == "bf16-true" else torch.float32
    eager = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, momentum=0.5)).to(dtype)
    model = copy.deepcopy(eager).to("xla")
    # With 4 values a channel, the biased variance is a quarter too small.
    for x in 4 * torch.randn(2, 2, 2, 1, 2, dtype=dtype):
        for module, device in ((eager, "cpu"), (model, "xla")):
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16-mixed"):
                module(x.to(device))
    torch_xla.sync()
    tolerance = 1e-5 if precision == "32" else 2**-6
    for ours, theirs in zip(model.buffers(), eager.buffers(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("error:.*an autograd kernel was not registered")
@pytest.mark.parametrize("kernels", [False, True])
def test_writes_of_batch_norm_and_of_lists_reach_all_that_shares_the_memory(kernels: bool, request) -> None:
    if kernels:
        cpu_kernels.kernels.keep()
        request.addfinalizer(cpu_kernels.kernels.undo)

    def written(device):
        x, mean, variance = torch.arange(8.0).view(4, 2).to(device), *(torch.ones(4).to(device) for _ in "mv")
        view = mean[1:]
        F.batch_norm(x, mean[:2], variance[:2], training=True)
        F.batch_norm(x.view(2, 4), mean, variance, training=True)
        parameters = [torch.zeros(4).to(device) for _ in range(10)]
        for each in parameters:
            each.grad = torch.ones(4).to(device)
        nn.utils.clip_grad_norm_([*parameters, parameters[0]], 1.0, foreach=True)
        torch._foreach_add_([x[:3], x[1:]], 1)
        gradient, before = parameters[1].grad, parameters[1].grad._version
        nn.utils.clip_grad_norm_(parameters, 0.5)
        assert gradient._version > before
        return [each.cpu() for each in (x, mean, variance, view, parameters[0].grad, gradient)]

    torch.testing.assert_close(written("xla"), written("cpu"))


def test_miscellany() -> None:
    check(
        [
            case(None, torch.norm, (3, 4), p=torch.inf),
            case(None, torch.norm, (3, 4), p=-torch.inf, dim=1, keepdim=True),
            case(
                None, torch.baddbmm, torch.full((2, 3, 3), torch.nan), (2, 3, 4), (2, 4, 3), beta=0, alpha=2
            ),
            case(None, F.interpolate, (1, 2, 7, 5), scale_factor=1.5, mode="bilinear"),
            case(None, F.interpolate, (1, 2, 7, 5), scale_factor=1.7),
            case(None, F.kl_div, (3, 4), torch.rand(3, 4), reduction="batchmean"),
            case(None, lambda x: x.std(1).diag() * x.std(), (3, 4)),
            case(None, F.huber_loss, (3, 4), (3, 4), delta=0.5),
            case(None, F.cross_entropy, (3,), torch.tensor(1), torch.rand(3), reduction="sum"),
            case(None, lambda x: F.pdist(x.detach(), torch.inf) * x.sum(), (4, 3)),
            case(None, lambda x: torch._chunk_cat([x.detach()] * 2, 0, 2) * x.sum(), (3, 3)),
            case(None, torch.diagonal, (3, 4, 5), 1),
            case(None, torch.diag_embed, (3, 4), dim1=0, dim2=1),
            case(None, torch.clamp_min, (3, 1, 4), (3, 4)),
            case(None, lambda x: x.sum(()) * x.mean((), True) * x.count_nonzero(()), (3, 4)),
            case(None, lambda x: x.amax() * x.amin() * x.logsumexp(1), (3, 4)),
        ]
    )


def without_gradient(function):
    """A backward pass may bring the argument into the graph's hash by itself."""
    return lambda x, **options: function(x.detach(), **options) * x.sum()


@pytest.mark.parametrize(
    ("function", "inputs", "name", "values"),
    [
        (F.pixel_shuffle, [(1, 4, 2, 2)], "upscale_factor", [2, 1]),
        (F.celu, [(9,)], "alpha", [0.5, 2.0]),
        (lambda x, alpha: F.elu_(x.clone(), alpha), [(9,)], "alpha", [0.5, 2.0]),
        *(
            (without_gradient(scatter), [(3, 3, 3)], "dim", [0, 1, -1])
            for scatter in (
                lambda x, dim: x.index_add(dim, order(x), x.sin(), alpha=2),
                lambda x, dim: x.index_copy(dim, order(x), x.sin()),
            )
        ),
        *(
            (without_gradient(pool), [(1, 2, 4, 4)], "divisor_override", [None, 1, 3])
            for pool in (
                partial(
                    F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, count_include_pad=False
                ),
                partial(F.avg_pool2d, kernel_size=2, padding=1),
                partial(F.avg_pool3d, kernel_size=2),
            )
        ),
    ],
)
def test_a_second_value_does_not_get_the_first_ones_graph(function, inputs, name, values) -> None:
    for value in values:
        check([case(None, function, *inputs, **{name: value})])


def order(x):
    return torch.tensor([2, 0, 1]).to(x.device)


def test_a_gru_takes_packed_sequences_on_the_cpu_and_on_xla() -> None:
    layer = torch.nn.GRU(3, 4, batch_first=True)

    def run(x, *weights):
        packed = pack_padded_sequence(x, torch.tensor([3, 4, 1]), batch_first=True, enforce_sorted=False)
        named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
        output, last = torch.func.functional_call(layer, named, (packed,))
        return torch.cat([output.data, last[0]])

    check([case(None, run, (3, 4, 3), *(tuple(weight.shape) for weight in layer.parameters()))])


def clipped(x, order):
    weights = [torch.zeros_like(row, requires_grad=True) for row in x]
    for weight, row in zip(weights, x, strict=True):
        weight.grad = row.clone()
    torch.nn.utils.clip_grad_norm_(weights, 1.0, order)
    return weights[0].grad


def special_cases(rank):
    def results(x):
        images = x[None, None]
        functions = [F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.elu, F.softplus]
        functions += [torch.max, torch.min, torch.argmax, torch.argmin, F.normalize, torch.Tensor.sign]
        return {function.__name__: function(x) for function in functions} | {
            "clamp": [x.clamp(max=1), x.clamp(min=1), x.clamp(0, 1)],
            "extremes": [x.amax(1), x.amin(0), *x.max(1), x.maximum(-x), x.minimum(x.T), x.logsumexp(1)],
            "pools": [F.max_pool2d(images, 2), F.adaptive_max_pool2d(images, 1)],
            "clipped": [clipped(x, 2), clipped(x, torch.inf)],
        }

    x = torch.tensor([[3.0, -4.0], [0.5, torch.nan]])
    actual = ddpx.compile(results, strict=True)(x.to(ddpx.init()))
    assert_close(actual, results(x))

    def extremes(x):
        along_rows = [x.amax(1), x.amin(1, keepdim=True), *x.max(1), *x.min(1), x.argmax(1), x.argmin(1)]
        return [*along_rows, x[0].max(), x[1].min(), x.logsumexp(1), x.count_nonzero(1)]

    lowest = torch.finfo(torch.float32).min
    x = torch.tensor([[-torch.inf] * 3, [torch.inf] * 3, [lowest, -torch.inf, lowest], [0, 1, torch.inf]])
    assert_close(ddpx.compile(extremes, strict=True)(x.to(ddpx.init())), extremes(x))

    def places(x):
        return x.argmax(1), x.argmin(0, True), x.argmax(), x.argmin(keepdim=True), x.max(1)[1], x.min(1)[1]

    x = torch.tensor([[torch.nan, 1, 2], [1, torch.nan, torch.nan], [1, 2, 2]])
    assert_close(ddpx.compile(places, strict=True)(x.to(ddpx.init())), places(x))

    def on_the_host(x):
        return torch.linalg.svdvals(x), torch.linalg.pinv(x), x.copysign(-1.0)

    x = torch.arange(24.0).view(2, 3, 4).square().sin()
    assert_close(on_the_host(x.to(ddpx.init())), on_the_host(x))


def test_nans_infinities_and_ops_that_run_on_the_host() -> None:
    run_ranks(special_cases, 1)


def of_mixed_types(mask, counts, x):
    small, half = counts.to(torch.uint8), x.bfloat16()
    return {
        "where": [
            torch.where(mask, *pair) for pair in ((counts, x), (half, x), (mask, counts), (counts, 0.5))
        ],
        "cumsum": [
            mask.cumsum(0),
            small.cumsum(0),
            small.cumsum(0, dtype=torch.uint8),
            x.cumsum(0, dtype=int),
        ],
        "trace": small.expand(4, 4).trace(),
        "clamp": [counts.clamp(min=1e-3), counts.clamp_min(0.5), counts.clamp_max(2.5), counts.clamp(1, 2)],
        "remainder": counts % 2.5,
        "addc": [x.addcmul(counts, x, value=0.5), x.addcdiv(counts, x, value=0.5)],
        "smooth_l1": F.smooth_l1_loss(counts, x),
        "max_pool": F.max_pool2d(small.expand(1, 2, 4) * 0, 2, return_indices=True),
        "wrapped": [small == -56, small > 256],
        "asin": mask.asin(),
        "infinite": [small.isneginf(), mask.isposinf()],
        "linspace": torch.linspace(0, 3, 3, dtype=torch.int64, device=x.device) * 2,
        "cummax": [*counts.cummax(0), *x.expand(2, 4).cummax(0)],
    }


def test_integers_booleans_and_mixed_types_are_promoted_as_in_eager() -> None:
    given = torch.tensor([True, True, False, True]), torch.tensor([200, 0, 200, 3]), torch.randn(4) + 5
    actual = of_mixed_types(*(tensor.to("xla") for tensor in given))
    torch_xla.sync()
    assert_close(actual, of_mixed_types(*given))


def test_pooling_integers_with_a_divisor() -> None:
    x = torch.arange(16).view(1, 4, 4)
    assert_close(F.avg_pool2d(x.to("xla"), 2, divisor_override=3), F.avg_pool2d(x, 2, divisor_override=3), 0)


def whole_divisions(large, small, x):
    return {
        "integers": [large // 3, large // small, large.div(small, rounding_mode="trunc"), 2**60 // large],
        "narrow": [large.int() // 7, small.to(torch.uint8) // 2],
        "floats": [x // 0.1, x // small, x.bfloat16() // 0.3, x.div(-0.7, rounding_mode="trunc"), x // 0],
        "shifts": [large >> 3, small << 40, large >> small.abs()],
        "infinities": [
            x % torch.inf,
            x % -0.3,
            F.logsigmoid(x.sign() * torch.inf).isnan(),
            F.softshrink(x / x),
        ],
        "powers": [(-1) ** small, small.sign() ** small, 2**small],
    }


def test_division_that_rounds_is_exact() -> None:
    large = torch.tensor([2**24 + 1, -(2**53) - 1, 2**62 + 5, -7])
    given = large, torch.tensor([1, 7, -3, -2]), torch.tensor([1.0, -0.7, 6.3, 0.0])
    before = lazy.fallback_counts()
    actual = whole_divisions(*(tensor.to("xla") for tensor in given))
    torch_xla.sync()
    assert lazy.fallback_counts() == before
    assert_close(actual, whole_divisions(*given), 0)


def test_second_derivatives() -> None:
    cases = [
        case(None, lambda x, w: torch.einsum("bi,oi->bo", x, w).tanh(), (3, 4), (2, 4)),
        case(None, lambda x: F.max_pool2d(x.sin(), 2).square(), (1, 2, 4, 4)),
        case(None, lambda x: F.max_pool3d(x.sin(), 2).square(), (1, 1, 2, 4, 4)),
        case(
            None, lambda x: F.interpolate(x, (5, 3), mode="bilinear", align_corners=True).sin(), (1, 2, 3, 4)
        ),
        case(None, lambda x: F.interpolate(x, scale_factor=2).sin(), (1, 2, 3, 4)),
    ]
    check(cases, order=2)


def test_scatter_with_repeated_indexes() -> None:
    places = torch.tensor([[0, 2, 2], [1, 1, 1]])
    reducing = [
        case(
            None,
            lambda x, at, y, how=how: x.detach().scatter_reduce(1, at, y.detach(), how) * x,
            (2, 4),
            places,
            (2, 3),
        )
        for how in ("prod", "amax", "amin")
    ]
    check([case(None, lambda x, at: x.scatter(1, at, 1.0), (2, 4), places), *reducing])


def of_a_spectrum(signal, weights):
    window = torch.hann_window(8).to(signal.device)
    spectrum = torch.stft(signal, 8, 2, window=window, return_complex=True)
    mixed = torch.einsum("bft,fg->bgt", spectrum, torch.view_as_complex(weights)).tanh() / (spectrum + 9)
    loss = torch.istft(mixed, 8, 2, window=window).square().mean() + spectrum.abs().mean()
    wide = spectrum.detach().to(torch.complex128)
    return loss, torch.autograd.grad(loss, (signal, weights)), wide, (wide * 1j).bool()


def test_complex_numbers() -> None:
    given = torch.randn(2, 16), torch.randn(5, 5, 2) / 9
    actual = of_a_spectrum(*(tensor.to("xla").requires_grad_() for tensor in given))
    assert_close(actual, of_a_spectrum(*(tensor.requires_grad_() for tensor in given)))
    assert_close(lazy.download([actual[2]])[0], actual[2], 0)


def test_rotary_embedding_by_complex_product_stays_on_the_device() -> None:
    def rotate(x, angles):
        return torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(angles)).transpose(0, 1)

    check([case(None, rotate, (3, 4, 2), (4, 2))])


def test_a_bad_call_gets_eagers_error() -> None:
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        torch.dot(torch.ones(2).to("xla"), torch.ones(3).to("xla"))


def on_a_stand_in(_, kind):
    fakes.start_for_comparing(kind)
    for test in (
        test_activation_gradients,
        test_batch_norm_gradients_in_training_and_frozen,
        test_norms_of_values_far_from_zero,
        test_miscellany,
        test_integers_booleans_and_mixed_types_are_promoted_as_in_eager,
        test_division_that_rounds_is_exact,
        test_second_derivatives,
        test_scatter_with_repeated_indexes,
        test_complex_numbers,
    ):
        torch.manual_seed(0)
        test()
    special_cases(0)
    lookups(0)


@pytest.mark.parametrize("kind", ["tpu", "gpu"])
def test_the_same_holds_with_an_accelerators_lowerings(kind) -> None:
    run_ranks(on_a_stand_in, 1, kind, join=False)


def lookups(rank):
    def results(x):
        best = x[0].topk(2).indices
        # Its declared type is not the one in the graph.
        mixed = best.int() + best[0] * 0
        bags = F.embedding_bag(best[None], -x.abs(), mode="max")
        changed = [x.index_add(0, best, x[:2]), x.index_copy(0, best, x[:2])]
        return x.index_select(0, best), F.embedding(best, x), F.embedding(mixed, x), bags, changed

    x = torch.randn(4, 4)
    assert_close(results(x.to("xla")), results(x))


def test_lookups_take_the_indexes_of_topk() -> None:
    run_ranks(lookups, 1)


@pytest.mark.parametrize("order", [2, torch.inf])
def test_the_gradient_of_complex_renorm_is_eagers(order: float) -> None:
    x, weights = torch.randn(2, 3, 4, dtype=torch.complex64)
    for function in (torch.renorm, lambda y, *args: (y * 1).renorm_(*args)):
        leaves = [x.to(device).detach().requires_grad_() for device in ("xla", "cpu")]
        assert_close(
            *(torch.autograd.grad(function(y, order, 0, 1), y, weights.to(y.device)) for y in leaves)
        )


def test_a_parameter_can_be_written_after_it_is_parametrized() -> None:
    results = []
    for device in ("xla", "cpu"):
        torch.manual_seed(0)
        layer = nn.Linear(3, 2).to(device)
        weight = layer.weight
        for change in (
            partial(nn.utils.parametrize.register_parametrization, layer, "weight", nn.Tanh()),
            partial(nn.utils.parametrize.remove_parametrizations, layer, "weight"),
        ):
            change()
            layer(torch.ones(1, 3).to(device)).sum().backward()
            with torch.no_grad():
                weight.sub_(weight.grad)
        results.append(layer.weight)
    assert_close(*results)


def test_a_write_through_unfold_changes_only_its_windows() -> None:
    x = torch.arange(35.0).view(5, 7)
    for view in (lambda y: y, lambda y: y[1:].T):
        for arguments in ((0, 1, 2), (1, 2, 3), (-1, 2, 2), (1, 3, 4), (0, 4, 4)):
            results = [x.to(device, copy=True) for device in ("xla", "cpu")]
            windows = [view(each).unfold(*arguments).mul_(-2) for each in results]
            assert_close(*zip(results, windows, strict=True))
    leaves = [x.to(device, copy=True).requires_grad_() for device in ("xla", "cpu")]
    assert_close(*(torch.autograd.grad(y.unfold(1, 3, 1).square().sum(), y) for y in leaves))
    with pytest.raises(ddpx.DDPXError, match="overlapping windows"):
        (y := x.to("xla")).unfold(1, 3, 1).add_(1)
        y.cpu()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scalar_is_not_rounded_to_half_precision_and_does_not_widen_it(dtype: torch.dtype) -> None:
    def results(x: torch.Tensor) -> list[torch.Tensor]:
        wide = torch.tensor(3).to(x.device)
        halves = [x / 2**17, x * 2**-26, x * 257, x - 100.3, x.maximum(wide.float()), wide.float().minimum(x)]
        return [*halves, x.int() % wide, x.int() & wide, x.int() << wide]

    x = torch.arange(-2000, 2000, 37).to(dtype)
    assert_close(results(x.to("xla")), results(x), 0)
