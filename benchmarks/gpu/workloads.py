"""The six workloads for a GPU, at full size and at a rehearsal's. All have random weights and no dropout."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.workloads import GPT2, Batch, from_torchvision, labelled, loss_of, text
from ddpx import flops


@dataclass(frozen=True, kw_only=True)
class Workload(workloads.Workload):
    # A generous estimate of a run's tensors. It decides how many runs share the card while they compile.
    gigabytes: float
    accumulate: int = 1
    timed_steps: int = 10


class WithLoss(nn.Module):
    """The model and its loss, which a compiler can then fuse."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return loss_of(self.model, (inputs, labels))


class _Bert(nn.Module):
    def __init__(self, **sizes: int) -> None:
        import transformers

        super().__init__()
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.model = transformers.BertForSequenceClassification(transformers.BertConfig(**rates, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens).logits


class _LlamaWithLora(nn.Module):
    """By default 135M parameters, in the shape of SmolLM."""

    def __init__(self, layers: int = 30, head_size: int = 64, vocabulary: int = 49152) -> None:
        import peft
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            num_hidden_layers=layers,
            hidden_size=9 * head_size,
            intermediate_size=24 * head_size,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"])
        self.model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def _vit(**sizes: Any) -> nn.Module:
    import timm

    return timm.create_model("vit_base_patch16_224", **sizes)


def _shallow_resnet(block: str) -> nn.Module:
    """The stem and one block of torchvision's."""
    from torchvision.models import resnet

    model = resnet.ResNet(getattr(resnet, block), [1, 1, 1, 1], zero_init_residual=True)
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(64 * getattr(resnet, block).expansion, 10)
    return model


def _sentences(rows: int, length: int, generator: torch.Generator) -> Batch:
    return text(generator, rows, length)[0], torch.randint(2, (rows,), generator=generator)


def _adamw(rate: float) -> Any:
    return partial(torch.optim.AdamW, lr=rate)


# The rates are low, so that rounding does not drive the contenders' losses apart within 20 steps.
_sgd = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
_resnet = partial(from_torchvision, zero_init_residual=True)
_photos = partial(labelled, (128, 3, 224, 224))
_workload = partial(Workload, precision="bf16-mixed")

# Runs start in this order, so the longest compile is first. Launches set the pace in the first three.
WORKLOADS = {
    "lora": _workload(
        model=_LlamaWithLora,
        batch=partial(text, rows=4, length=256),
        optimizer=_adamw(3e-4),
        accumulate=4,
        gigabytes=4,
    ),
    "bert": _workload(model=_Bert, batch=partial(_sentences, 32, 128), optimizer=_adamw(2e-6), gigabytes=4.5),
    "resnet18": _workload(
        model=partial(_resnet, "resnet18", num_classes=10),
        batch=partial(labelled, (256, 3, 32, 32)),
        optimizer=_sgd,
        gigabytes=1,
    ),
    "resnet50": _workload(model=partial(_resnet, "resnet50"), batch=_photos, optimizer=_sgd, gigabytes=8),
    "vit": _workload(model=_vit, batch=_photos, optimizer=_adamw(1e-5), gigabytes=12),
    "gpt2": _workload(
        model=GPT2, batch=partial(text, rows=8, length=1024), optimizer=_adamw(1e-4), gigabytes=14
    ),
}
_words, _thumbnails = partial(text, rows=2, length=8), partial(labelled, (4, 3, 16, 16))
_BERT_SIZES = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 32, "vocab_size": 1000}
_TINY: dict[str, tuple[Any, Any]] = {
    "lora": (partial(_LlamaWithLora, layers=1, head_size=4, vocabulary=1000), _words),
    "bert": (partial(_Bert, **_BERT_SIZES), partial(_sentences, 2, 8)),
    "resnet18": (partial(_shallow_resnet, "BasicBlock"), _thumbnails),
    "resnet50": (partial(_shallow_resnet, "Bottleneck"), _thumbnails),
    "vit": (partial(_vit, depth=1, embed_dim=24, img_size=16), _thumbnails),
    "gpt2": (partial(GPT2, n_layer=1, n_embd=24, vocab_size=1000), _words),
}


def workload_of(name: str, is_rehearsal: bool) -> Workload:
    model, batch = _TINY[name]
    return replace(WORKLOADS[name], model=model, batch=batch) if is_rehearsal else WORKLOADS[name]


def step_flops(workload: Workload) -> int:
    """The products of one update, counted on one row on the CPU. A frozen weight's gradient is not one."""
    inputs, labels = workload.batch(torch.Generator())
    model = WithLoss(workload.model()).eval()  # Batch norm cannot train on one row.
    with flops.Counter() as counter:
        model(inputs[:1], labels[:1]).backward()
    return counter.total * len(inputs) * workload.accumulate
