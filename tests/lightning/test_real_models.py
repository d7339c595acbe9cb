"""Architectures that others wrote, made small, against one eager process."""

import pytest
import torch
import torchvision

from tests.harness import assert_close, run_ranks
from tests.lightning.modules import ZERO_REPLAYED, Classifier, PerBatch, trainer


class MobileNet(Classifier):
    def layers(self):
        blocks = [[1, 8, 1, 1], [2, 8, 2, 2]]
        return torchvision.models.MobileNetV2(4, 0.25, blocks, dropout=0.0)

    def batch(self):
        return torch.randn(4, 3, 16, 16), torch.randint(4, (4,))


class VisionTransformer(MobileNet):
    def layers(self):
        return torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=4)


class CausalLanguageModel(Classifier):
    def layers(self):
        import transformers

        sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout))

    def batch(self):
        return torch.randint(50, (4, 16))

    def loss(self, batch):
        return self.net(batch, attention_mask=(batch > 2) | (batch.cumsum(1) < 60), labels=batch).loss


class MaskedTransformer(Classifier):
    def layers(self):
        return torch.nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)

    def batch(self):
        return torch.randn(4, 5, 8)

    def loss(self, batch):
        mask = torch.ones(5, 5, dtype=torch.bool, device=batch.device).triu(1)
        return (self.net(batch, batch, tgt_mask=mask) - batch).square().mean()


class Lstm(MaskedTransformer):
    def layers(self):
        return torch.nn.LSTM(8, 8, 2, batch_first=True)

    def loss(self, batch):
        return (self.net(batch)[0] - batch).square().mean()


def against_eager(rank, kind):
    expected, module, counter = kind(lr=0.02, momentum=0.9), kind(lr=0.02, momentum=0.9), PerBatch()
    batches = [module.batch() for _ in range(8)]
    trainer("auto", 1).fit(expected, iter(batches))
    fitter = trainer(ZERO_REPLAYED | {"strict": True}, 1, callbacks=[counter])
    fitter.fit(module, iter(batches))
    assert_close(module.state_dict(), expected.state_dict())
    assert (counter.compiles[-1], counter.executions[-1]) == (1, 8)
    assert fitter.strategy.report()["replayed_calls"] > 0


@pytest.mark.parametrize("kind", [MobileNet, VisionTransformer, CausalLanguageModel, MaskedTransformer, Lstm])
def test_trains_as_one_replayed_graph(kind):
    run_ranks(against_eager, 1, kind, join=False)
