"""Samplers draw what eager PyTorch's do, by their statistics, and follow torch's generator."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch_xla

import ddpx
from ddpx.backends.xla.runtime import lazy
from tests.devices import fakes
from tests.harness import run_ranks

DRAWS = 1_000_000


def assert_rate(hits, chance, what):
    """Within 5 standard deviations."""
    count, expected = int(hits.sum()), hits.numel() * chance
    assert abs(count - expected) <= 5 * math.sqrt(expected * (1 - chance)), (what, count, expected)


def draws(ones):
    weights = torch.cat([ones[:1] * 0, ones[:1], ones[:1000] / 1024, ones[:1] * 0])
    return {
        "bernoulli": torch.bernoulli(ones / 1024),
        "in place": torch.empty_like(ones).bernoulli_(ones / 1024),
        "dropout": F.dropout(ones, 0.1),
        "uniform": torch.rand_like(ones),
        "exponential": torch.empty_like(ones).exponential_(2),
        "one each": torch.multinomial(weights.expand(2000, -1), 1),
        "replaced": torch.multinomial(weights, 2000, replacement=True),
        "distinct": torch.multinomial(weights, 1001),
        "normal": torch.normal(torch.stack([ones[:1], -ones[:1]]), ones[:50_000] / 2),
        "permutation": torch.randperm(DRAWS // 10, device=ones.device),
    }


def statistics(_, kind):
    device = fakes.start_for_comparing(kind)
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        drawn = ddpx.compile(draws, strict=True)(torch.ones(DRAWS, dtype=dtype).to(device))
        drawn = {name: value.cpu() for name, value in drawn.items()}
        assert {value.dtype for value in drawn.values()} == {dtype, torch.int64}
        assert_rate(drawn["bernoulli"] == 1, 1 / 1024, "bernoulli")
        assert_rate(drawn["in place"] == 1, 1 / 1024, "bernoulli_")
        assert_rate(drawn["dropout"] == 0, 0.1, "dropout")
        assert_rate(drawn["uniform"] < 1 / 4096, 1 / 4096, "uniform")
        assert 0.99 < drawn["uniform"].max() < 1
        assert_rate(drawn["exponential"] > 4, math.exp(-8), "the exponential's tail")
        assert 0 < drawn["exponential"].min() < 2e-6 and drawn["exponential"].isfinite().all()
        for name in ("one each", "replaced"):
            assert_rate(drawn[name] > 1, 1000 / 2024, name)
            assert drawn[name].min() == 1 and drawn[name].max() <= 1001 and len(drawn[name].unique()) > 500
        assert drawn["distinct"].sort().values.tolist() == list(range(1, 1002))
        normal = drawn["normal"].float()
        torch.testing.assert_close(normal.mean(1), torch.tensor([1.0, -1.0]), rtol=0, atol=0.012)
        torch.testing.assert_close(normal.std(1), torch.tensor([0.5, 0.5]), rtol=0, atol=0.01)
        order = drawn["permutation"]
        assert torch.equal(order.sort().values, torch.arange(DRAWS // 10))
        assert_rate(order[1:] > order[:-1], 0.5, "ascents")
    # A loop over its places would take quadratic time.
    assert "while" not in lazy.graph_text([torch.randperm(10, device=device)])


@pytest.mark.parametrize("kind", ["cpu", "tpu"])
def test_small_probabilities_survive_in_every_type(kind):
    run_ranks(statistics, 1, kind, join=False)


def seeding(_):
    from torch import manual_seed  # Before ddpx has started.

    device = fakes.start_for_comparing("cpu")

    def noise():
        return torch.cat([torch.randn(4, device=device), torch.randperm(9, device=device)])

    def seeded():
        manual_seed(7)
        return noise()

    def forked():
        with torch.random.fork_rng():
            return noise()

    def restored():
        state = torch.get_rng_state().clone()
        drawn = noise()
        torch.set_rng_state(state)
        return drawn

    def from_a_generator():
        torch.set_rng_state(torch.Generator().manual_seed(3).get_state())
        return noise()

    def fixed_aside():
        with torch.random.fork_rng():
            return seeded()

    def steps(draw, replay):
        step = ddpx.compile(lambda: torch.stack([noise(), draw(), draw(), noise(), noise()]), replay=replay)
        torch.manual_seed(0)
        return torch.stack([step().cpu() for _ in range(6)])

    for draw in (seeded, forked, restored, from_a_generator, fixed_aside):
        traced = steps(draw, replay=False)
        assert torch.equal(steps(draw, replay=True), traced), draw.__name__
        before, first, second, after, last = traced.unbind(1)
        assert torch.equal(first, second) and not torch.equal(before, first), draw.__name__
        assert torch.equal(after, first) == (draw in (forked, restored)) and not torch.equal(after, last)
        assert torch.equal(first[4], first[5]) == (draw not in (forked, restored)), draw.__name__
        assert torch.equal(last[4], last[5]) == (draw in (seeded, from_a_generator)), draw.__name__

    step = ddpx.compile(noise)

    def second_draw(seed):
        torch.manual_seed(0)
        torch_xla.manual_seed(seed)
        return [step().tolist() for _ in range(2)][1]

    assert second_draw(1) == second_draw(1) != second_draw(2)

    # The device's part of the state must not disturb the host's numbers.
    torch.randn(3)
    state, expected = torch.get_rng_state(), torch.randn(33, dtype=torch.float64)
    assert torch.equal(
        torch.randn(33, dtype=torch.float64, generator=torch.Generator().set_state(state)), expected
    )


def test_seeding_or_restoring_torchs_generator_repeats_the_devices_draws():
    run_ranks(seeding, 1, join=False)
