"""`16-mixed`. On a CPU Lightning would take bfloat16 for it, so the oracle is given the plugin."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import ddpx
from ddpx.lightning.precision import precision_for
from tests.harness import assert_close, is_xla, replays, run_ranks
from tests.lightning.modules import TRACED, ZERO_REPLAYED, Classifier, loader, trainer


class Overflowing(Classifier):
    """Its sums are float32, so that the oracle's roundings are ours. Its gradients pass through float16."""

    def loss(self, batch):
        self.product_type = (batch[0] @ batch[0].T).dtype
        with torch.autocast("cpu", enabled=False):
            logits = self(batch[0])
            logits.register_hook(lambda gradient: gradient + 0 * gradient.half())
            return torch.nn.functional.cross_entropy(logits, batch[1])


def fit(strategy, steps, ckpt_path=None):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
    options = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "use_distributed_sampler": False}
    fitter = trainer(strategy, max_steps=steps, gradient_clip_val=0.5, **options)
    fitter.fit(module := Overflowing("AdamW", lr=0.05), loader(64), ckpt_path=ckpt_path)
    assert module.product_type == torch.float16
    return fitter, (module.state_dict(), fitter.optimizers[0].state_dict()["state"])


def scales_the_loss(rank):
    stock, expected = fit("ddp", 24)
    assert 4 < expected[1][0]["step"] < 22  # Some steps were skipped.
    fit("ddp", 8)[0].save_checkpoint("ddp.ckpt")
    for strategy, start in ((TRACED, None), (ZERO_REPLAYED, None), (TRACED, "ddp.ckpt")):
        fitter, actual = fit(strategy, 24, start)
        assert_close(actual, expected)
        assert fitter.precision_plugin.state_dict() == stock.precision_plugin.state_dict()
        report = fitter.strategy.report()
        assert len(report["graphs"]) == (is_xla() and not start) and not report["graph_cuts"]
        assert bool(report["replayed_calls"]) == (replays() and strategy is ZERO_REPLAYED)
    fitter.save_checkpoint("ours.ckpt")
    assert torch.load("ours.ckpt", weights_only=True)["MixedPrecision"] == stock.precision_plugin.state_dict()

    trainer(TRACED, max_steps=8).fit(exact := Classifier(), loader(64))
    trainer(TRACED, max_steps=8, precision="16-mixed").fit(rounded := Classifier(), loader(64))
    assert_close(rounded.state_dict(), exact.state_dict(), 2 * torch.finfo(torch.float16).eps)
    assert not torch.equal(rounded.net[0].weight, exact.net[0].weight)


@pytest.mark.contract
def test_loss_scaling_skips_backs_off_grows_and_resumes_as_torchs_does():
    run_ranks(scales_the_loss, 2, join=False)


def test_a_tpu_refuses_float16():
    with pytest.raises(ddpx.DDPXError, match=r"TPU lacks\. Use 'bf16-mixed'"):
        precision_for("16-mixed", "tpu", "xla")
