"""Habits that cost nothing on a GPU and could cost a compile a step here. Nothing here knows of XLA."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrizations

_WORDS, _CLASSES = 1000, 10


class _Task(lightning.LightningModule):
    def loss(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def training_step(self, batch: Any) -> Tensor:
        self.log("loss", loss := self.loss(batch), batch_size=1)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3, momentum=0.9)


class _Classifier(_Task):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        sizes: Any = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
        sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(vocab_size=_WORDS, num_attention_heads=4, **sizes)
        self.model = transformers.BertForSequenceClassification(config)

    def loss(self, batch: Any) -> Tensor:
        return self.model(**batch).loss


class _Writer(_Task):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        sizes: Any = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
        config = transformers.LlamaConfig(vocab_size=_WORDS, num_attention_heads=4, pad_token_id=0, **sizes)
        self.model: Any = transformers.LlamaForCausalLM(config)

    def loss(self, batch: Any) -> Tensor:
        return self.model(batch, labels=batch).loss

    def validation_step(self, batch: Tensor) -> None:
        self.model.generate(
            batch, attention_mask=torch.ones_like(batch), min_new_tokens=64, max_new_tokens=64
        )


def _network(wrap: Callable[[nn.Module], nn.Module] = lambda layer: layer) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in ((3, 32), (32, 64), (64, 128)):
        layers += [wrap(nn.Conv2d(*channels, 3, padding=1)), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), wrap(nn.Linear(128 * 16, _CLASSES)))


class _Measured(_Task):
    def __init__(self) -> None:
        from torchmetrics import MetricCollection
        from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

        super().__init__()
        self.model, self.accuracy = _network(), MulticlassAccuracy(_CLASSES)
        kinds = (MulticlassAccuracy, MulticlassF1Score, MulticlassAUROC)
        self.metrics = MetricCollection([kind(_CLASSES) for kind in kinds])

    def loss(self, batch: Any) -> Tensor:
        self.accuracy(scores := self.model(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)
        return functional.cross_entropy(scores, batch[1])

    def validation_step(self, batch: Any) -> None:
        self.metrics.update(self.model(batch[0]), batch[1])

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.metrics.compute())
        self.metrics.reset()


class _Sliced(_Task):
    """CutMix, and a queue as MoCo keeps one."""

    queue: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.model, self.position = _network(), 0
        self.register_buffer("queue", torch.zeros(1024, _CLASSES))

    def loss(self, batch: Any) -> Tensor:
        images, labels = batch[0].clone(), batch[1]
        (top, bottom), (left, right) = (sorted(random.sample(range(33), 2)) for _ in range(2))
        images[:, :, top:bottom, left:right] = images.flip(0)[:, :, top:bottom, left:right]
        share, scores = (bottom - top) * (right - left) / 32**2, self.model(images)
        own, other = (functional.cross_entropy(scores, each) for each in (labels, labels.flip(0)))
        contrast = (scores @ self.queue.clone().T).logsumexp(1).mean()
        self.queue[self.position : self.position + len(scores)] = scores.detach()
        self.position = (self.position + len(scores)) % len(self.queue)
        return (1 - share) * own + share * other + 0.1 * contrast


class _Normed(_Task):
    def __init__(self) -> None:
        super().__init__()
        self.weighted = _network(parametrizations.weight_norm)
        self.spectral = _network(parametrizations.spectral_norm)

    def loss(self, batch: Any) -> Tensor:
        deviation, mean = torch.std_mean(batch[0], dim=(2, 3), keepdim=True)
        images = (batch[0] - mean) / deviation
        return functional.cross_entropy(self.weighted(images) + self.spectral(images), batch[1])


def _padded_to_the_longest() -> dict[str, Tensor]:
    longest = round(8 * 64 ** random.random())
    lengths = torch.tensor([longest, *(random.randint(4, longest) for _ in range(7))])
    mask = (torch.arange(longest) < lengths[:, None]).long()
    tokens = torch.randint(1, _WORDS, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "labels": torch.randint(2, (8,))}


def _images() -> tuple[Tensor, Tensor]:
    return torch.randn(64, 3, 32, 32), torch.randint(_CLASSES, (64,))


class Case(NamedTuple):
    module: Callable[[], lightning.LightningModule]
    batch: Callable[[], Any]
    steps: int = 100
    validation_batches: int = 0
    is_padded: bool = False


CASES = {
    "padded": Case(_Classifier, _padded_to_the_longest, is_padded=True),
    "generate": Case(_Writer, lambda: torch.randint(3, _WORDS, (8, 32)), 10, 8),
    "torchmetrics": Case(_Measured, _images, validation_batches=8),
    "slices": Case(_Sliced, _images),
    "norms": Case(_Normed, _images),
}
