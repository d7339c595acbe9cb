"""The parts of `recipe=llm_fsdp`: models of Llama's shapes with new weights, and random tokens."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ddpx.errors import DDPXError

from .causal_lm import CausalLM, load_pretrained, pretrained
from .data import Indexed
from .text import PackedText

# Stored configs name the task so.
LargeCausalLM = CausalLM

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "llama-8b": dict(zip(_SIZES, (32, 4096, 14336, 32, 8), strict=True), vocab_size=128256),
    "llama-400m": dict(zip(_SIZES, (20, 1024, 4096, 16, 16), strict=True), vocab_size=50304),
    "llama-tiny": dict(zip(_SIZES, (2, 32, 96, 4, 2), strict=True), vocab_size=50304),
}
_TOKENIZER_OF_SHAPES = "distilbert/distilgpt2"


def language_model(*, name: str, spec: int, layers: int | None = None) -> nn.Module:
    """One of `SHAPES` with new weights, or else a pretrained model."""
    import transformers

    if name in SHAPES:
        config = transformers.LlamaConfig(**SHAPES[name], max_position_embeddings=spec)
        config.num_hidden_layers = layers or config.num_hidden_layers
    elif layers is not None:
        raise DDPXError(f"model.layers is for {', '.join(SHAPES)}. {name} has its own.")
    elif torch.get_default_device().type == "meta":  # A plan reads no weights.
        config = load_pretrained("AutoConfig", name)
    else:
        return pretrained(name=name, spec=spec)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _noise(length: int, row: int, seed: int | None) -> Tensor:
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(row))


class TextOrNoise(PackedText):
    """With no `root`, random tokens, which test a job's speed and memory and teach nothing."""

    def read(self) -> dict[str, Dataset]:
        if self.root is not None:
            if self.tokenizer in SHAPES:
                self.tokenizer = _TOKENIZER_OF_SHAPES
            return super().read()
        splits = {"train": range(2**16), "val": range(2**16, 2**16 + 2**10)}
        return {name: Indexed(rows, partial(_noise, self.spec)) for name, rows in splits.items()}
