"""The strategy's promise: DDP's numbers, from one compile and one execution a batch."""

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.precision import DoublePrecision, HalfPrecision

import ddpx
from tests.harness import Counts, assert_close, collective_calls, is_xla, replays, run_ranks
from tests.lightning.modules import (
    REPLAYED,
    TRACED,
    ZERO,
    ZERO_REPLAYED,
    Classifier,
    Evaluated,
    Normalized,
    PerBatch,
    Tied,
    compare_with_ddp,
    loader,
    trainer,
)


def matches_ddp(rank, world_size, optimizer, variants):
    fits = compare_with_ddp(
        lambda: Tied(*optimizer[:1], **optimizer[1]),
        lambda: [loader(world_size * 4 * 20, shuffle=True)],
        [variant | {"bucket_cap_mb": 0.0003} for variant in variants],
        world_size,
        options=lambda: {"max_steps": 20, "gradient_clip_val": 0.3, "accumulate_grad_batches": 2},
    )
    for module, fitter in fits[1:]:
        assert module.net[2].weight is module.net[0].weight
        report = fitter.strategy.report()
        assert sum(bucket["tensors"] for bucket in report["buckets"]) == 5 < len(report["buckets"]) + 4
        assert (report["replayed_calls"] > 20) == (replays() and fitter.strategy.options.replay)


@pytest.mark.parametrize(
    ("world_size", "optimizer", "variants"),
    [
        (2, ("AdamW", {"lr": 0.01}), [TRACED, REPLAYED, ZERO_REPLAYED]),
        (3, ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}), [TRACED, ZERO]),
    ],
)
@pytest.mark.contract
def test_matches_ddp_with_clipping_accumulation_tied_weights_and_warm_up(world_size, optimizer, variants):
    run_ranks(matches_ddp, world_size, world_size, optimizer, variants, join=False)


def counts_for_each_optimizer(rank):
    for name, strategy in [("SGD", TRACED), ("Adam", TRACED), ("AdamW", REPLAYED)]:
        counter = PerBatch()
        module = Normalized(name, lr=0.01, **({"momentum": 0.9} if name == "SGD" else {}))
        fitter = trainer(
            strategy, max_epochs=2, callbacks=[counter], enable_progress_bar=True, limit_val_batches=0
        )
        fitter.fit(module, loader(64))
        assert counter.compiles == [1] * 16
        assert counter.executions == list(range(1, 17))


def test_one_compile_and_one_execution_a_batch():
    run_ranks(counts_for_each_optimizer, 2)


def counts_with_accumulation(rank):
    for factor, expected_compiles in [(3, 3), (6, 0)]:
        counter, reductions = PerBatch(), collective_calls("reduce_scatter")
        trainer(ZERO, accumulate_grad_batches=factor, callbacks=[counter]).fit(Classifier(), loader(96))
        assert counter.compiles[-1] == expected_compiles
        assert counter.executions == list(range(1, 13))
        assert collective_calls("reduce_scatter") - reductions == 12 // factor

    class Unlogged(Classifier):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def on_train_batch_end(self, *_):
            self.reductions.append(collective_calls("all_reduce"))

    module = Unlogged()
    module.reductions = []
    trainer(TRACED, accumulate_grad_batches=3).fit(module, loader(48))
    assert [count - module.reductions[0] for count in module.reductions] == [0, 0, 1, 1, 1, 2]


def test_accumulation_adds_fixed_graphs_and_reduces_once_an_update():
    run_ranks(counts_with_accumulation, 2)


def counts_with_evaluation(rank):
    counts, fitter = Counts(), trainer({"strict": True}, 1, max_epochs=2, num_sanity_val_steps=2)
    fitter.fit(module := Evaluated(), loader(22), loader(12))
    assert counts.compiles == 3
    reasons = [graph["reason"] for graph in fitter.strategy.report()["graphs"]]
    assert reasons[2].startswith("a short last batch: batch[0] changed from (4, 8) to (2, 8)")
    counts = Counts()
    fitter.test(module, loader(20), verbose=False)
    assert (counts.compiles, counts.executions) == (0, 5)  # The same graph as validation.


def test_evaluation_is_compiled_and_a_short_batch_costs_one_graph():
    run_ranks(counts_with_evaluation, 1)


def reads_only_to_write(rank):
    from ddpx.collectives import job

    class Reads(L.Callback):
        def on_train_batch_start(self, *_):
            seen.append(job.current().backend.access.reads)

    seen = []
    fitter = trainer(TRACED, logger=CSVLogger("."), log_every_n_steps=5, callbacks=[Reads()])
    fitter.fit(Classifier(), loader(96))
    assert [batch for batch in range(11) if seen[batch + 1] > seen[batch]] == [4, 9]


def test_logging_reads_the_device_only_when_it_writes():
    run_ranks(reads_only_to_write, 2)


def starts_from_rank_zero(rank):
    class Odd(Classifier):
        def __init__(self, rank):
            super().__init__()
            torch.manual_seed(rank)
            self.net = self.layers()
            self.register_buffer("mask", torch.tensor([-torch.inf, -0.0, torch.nan, rank]))
            self.register_buffer("big", torch.tensor(2**60 + 1 + rank))
            self.register_buffer("flags", torch.tensor([rank == 0, rank != 0]))

        def on_train_start(self):
            self.at_start = {name: value.cpu().clone() for name, value in self.state_dict().items()}

    trainer(TRACED).fit(module := Odd(rank), loader(16))
    for name, value in Odd(0).state_dict().items():
        assert module.at_start[name].numpy().tobytes() == value.numpy().tobytes(), name
        if not name.startswith("net"):
            assert module.state_dict()[name].numpy().tobytes() == value.numpy().tobytes(), name


@pytest.mark.contract
def test_parameters_and_buffers_start_as_rank_zeros_bit_for_bit():
    run_ranks(starts_from_rank_zero, 2)


def honours_precision(rank):
    class Typed(Normalized):
        def forward(self, inputs):
            self.types = inputs.dtype, self.net[0].weight.dtype, (output := self.net(inputs)).dtype
            return output

    float32, bfloat16 = torch.float32, torch.bfloat16
    losses = {}
    for precision, strategy, types in [
        ("32-true", TRACED, (float32, float32, float32)),
        ("bf16-mixed", ZERO_REPLAYED, (float32, float32, bfloat16)),
        ("bf16-true", TRACED, (bfloat16, bfloat16, bfloat16)),
    ]:
        module, counter = Typed(), PerBatch()
        trainer(strategy, precision=precision, callbacks=[counter], limit_val_batches=0).fit(
            module, loader(160, 8)
        )
        assert (module.types, counter.compiles[-1]) == (types, int(is_xla()))
        losses[precision] = torch.tensor(counter.losses)
    for precision in ("bf16-mixed", "bf16-true"):
        assert not torch.equal(losses[precision], losses["32-true"])
        assert_close(
            losses[precision], losses["32-true"], 0.04
        )  # bfloat16 has 8 bits, and the loss is near 1.5.


@pytest.mark.contract
def test_bfloat16_is_honoured_with_batch_norm():
    run_ranks(honours_precision, 2)


@pytest.mark.parametrize("precision", ["16-true", "64-true", "transformer-engine"])
def test_other_precisions_are_refused_by_name(precision):
    with pytest.raises(ddpx.DDPXError, match=f"precision='{precision}'"):
        trainer("ddpx", precision=precision)


def test_precision_plugins_are_honoured_or_refused():
    assert trainer("ddpx", plugins=[HalfPrecision("bf16-true")]).precision == "bf16-true"
    with pytest.raises(ddpx.DDPXError, match="64-true"):
        trainer("ddpx", plugins=[DoublePrecision()])


@pytest.mark.parametrize(
    "settings",
    [
        {"bucket_cap_mb": 0},
        {"bucket_cap_mb": "25"},
        {"timeout": -1},
        {"replay": "yes"},
        {"zero_group_size": 2},
        {"zero_group_size": 3, "zero": True},
    ],
)
def test_bad_settings_are_refused_before_any_process_starts(settings):
    with pytest.raises(ddpx.DDPXError, match=next(iter(settings))):
        trainer(settings)
