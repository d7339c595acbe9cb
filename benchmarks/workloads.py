"""The models, data and optimizers that every contender trains. Nothing here knows of XLA."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]

CLASSES = 4
_VOCABULARY = 1000
_DISTINCT_BATCHES = 16
_ENDLESS = 10**6


class Transformer(nn.Module):
    """A causal language model. It has no dropout, so that contenders' losses can be compared."""

    def __init__(self, layers: int = 4, width: int = 128, length: int = 64) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, _VOCABULARY)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(self.norm(hidden))


class Stack(nn.Module):
    """Many small residual layers: the cost is in the number of tensors, not in their size."""

    def __init__(self, tensors: int, width: int = 16) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(tensors // 2))

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh() / len(self.layers)
        return hidden


class Thin(nn.Module):
    """Twelve of transformers' layers, 8 wide, so that the device has next to nothing to do."""

    def __init__(self, kind: str) -> None:
        import transformers

        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2}
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=32, pad_token_id=0, num_labels=CLASSES, **sizes, **rates
        )
        self.model = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits


class Llama(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int, device: str) -> None:
        import transformers

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
        with torch.device(device):
            config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes)
            self.model = transformers.LlamaForCausalLM(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


class GPT2(nn.Module):
    def __init__(self, **sizes: int) -> None:
        import transformers

        super().__init__()
        self.model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def _sentences(generator: torch.Generator) -> Batch:
    return torch.randint(1, 32, (2, 8), generator=generator), torch.randint(
        CLASSES, (2,), generator=generator
    )


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def from_torchvision(name: str, **options: Any) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, **options)


def _vit_small() -> nn.Module:
    import timm

    return timm.create_model("vit_small_patch16_224", img_size=128)


def labelled(shape: tuple[int, ...], generator: torch.Generator) -> Batch:
    inputs = torch.randn(shape, generator=generator)
    return inputs, torch.randint(10, shape[:1], generator=generator)


def text(generator: torch.Generator, rows: int = 16, length: int = 64) -> Batch:
    tokens = torch.randint(_VOCABULARY, (rows, length + 1), generator=generator)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[torch.Generator], Batch]
    optimizer: Callable[..., torch.optim.Optimizer]
    timed_steps: int  # In a turn.
    precision: Literal["32-true", "bf16-mixed"] = "32-true"
    # With a metric, two more logged values and clipping.
    is_monitored: bool = False
    # Its step reads the clock, so it can never be replayed.
    is_timed: bool = False


class Batches:
    """One replica's batches, made beforehand so that no contender waits for data."""

    def __init__(
        self, workload: Workload, rank: int, steps: int = _ENDLESS, distinct: int = _DISTINCT_BATCHES
    ) -> None:
        generator = torch.Generator().manual_seed(rank)
        self._batches = [workload.batch(generator) for _ in range(distinct)]
        self._steps = steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        return (self._batches[step % len(self._batches)] for step in range(self._steps))


def loss_of(model: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def decay(step: int) -> float:
    """The learning rate's factor, which differs at every step."""
    return 1 / (1 + step / 100)


def schedule(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, decay)


_adamw = partial(torch.optim.AdamW, lr=3e-4)
# At 1e-3, one changed bit in a weight moves eager PyTorch's own loss on ResNet-18 by 1% within 10 steps.
_sgd = partial(torch.optim.SGD, lr=2e-5, momentum=0.9)

SMALL = {
    "mlp": Workload(model=_mlp, batch=partial(labelled, (128, 784)), optimizer=_adamw, timed_steps=100),
    "transformer": Workload(model=Transformer, batch=text, optimizer=_adamw, timed_steps=10),
    "resnet18": Workload(
        model=partial(from_torchvision, "resnet18", num_classes=10),
        batch=partial(labelled, (64, 3, 32, 32)),
        optimizer=_sgd,
        timed_steps=10,
    ),
}
_images = partial(Workload, batch=partial(labelled, (16, 3, 128, 128)))
_IN_FLOAT32 = {
    "resnet50": _images(
        model=partial(from_torchvision, "resnet50", zero_init_residual=True), optimizer=_sgd, timed_steps=1
    ),
    "mobilenet": _images(
        model=partial(from_torchvision, "mobilenet_v3_large", dropout=0.0), optimizer=_sgd, timed_steps=3
    ),
    "vit": _images(model=_vit_small, optimizer=_adamw, timed_steps=1),
    "gpt2": Workload(model=GPT2, batch=partial(text, rows=2, length=256), optimizer=_adamw, timed_steps=1),
}
FULL_SIZE = _IN_FLOAT32 | {
    f"{name}-bf16": replace(workload, precision="bf16-mixed") for name, workload in _IN_FLOAT32.items()
}
WORKLOADS = SMALL | FULL_SIZE
STACKS = {
    f"stack{tensors}": Workload(
        model=partial(Stack, tensors), batch=partial(labelled, (8, 16)), optimizer=_adamw, timed_steps=30
    )
    for tensors in (200, 2000)
}
_thin = partial(Workload, batch=_sentences, optimizer=_adamw, is_monitored=True)
HOST_BOUND = {
    "thin-bert": _thin(model=partial(Thin, "bert"), timed_steps=10),
    "thin-llama": _thin(model=partial(Thin, "llama"), timed_steps=10),
    "thin-bert-timed": _thin(model=partial(Thin, "bert"), timed_steps=10, is_timed=True),
}
SHARDED = {
    "llama-34m": Workload(
        model=partial(Llama, 8, 512, _VOCABULARY, "cpu"),
        batch=partial(text, rows=4),
        optimizer=_adamw,
        timed_steps=2,
    ),
    "llama-438m": Workload(
        model=partial(Llama, 20, 1024, 50304, "meta"),
        batch=partial(text, rows=1),
        optimizer=_adamw,
        timed_steps=1,
    ),
}
ALL = WORKLOADS | STACKS | HOST_BOUND | SHARDED
