"""A causal language model that no one device need hold: built in `configure_model`, with a chunked loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

import ddpx

from .causal_lm import CausalLM, load_pretrained, pretrained
from .data import Draw
from .text import PackedText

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
# Their logits are the head's product and nothing more. Others scale or cap them.
PLAIN_HEADS = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "gpt_neox", "phi3", "olmo2")


def language_model(*, name: str, spec: int, layers: int | None = None) -> nn.Module:
    """One of `SHAPES` with new weights, or else a pretrained model."""
    import transformers

    if name in SHAPES:
        config = transformers.LlamaConfig(**SHAPES[name], max_position_embeddings=spec)
        config.num_hidden_layers = layers or config.num_hidden_layers
    elif layers is not None:
        raise ddpx.DDPXError(f"model.layers is for {', '.join(SHAPES)}. {name} has its own.")
    elif torch.get_default_device().type == "meta":  # A plan reads no weights.
        config = load_pretrained("AutoConfig", name)
    else:
        return pretrained(name=name, spec=spec)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


class _Noise(Dataset):
    def __init__(self, length: int, rows: range) -> None:
        self.length, self.rows = length, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Draw | int) -> Tensor:
        generator = torch.Generator().manual_seed(self.rows[key.row if isinstance(key, Draw) else key])
        return torch.randint(256, (self.length,), generator=generator)


class TextOrNoise(PackedText):
    """With no `root`, random tokens, which test a job's speed and memory and teach nothing."""

    def read(self) -> dict[str, Dataset]:
        if self.root is not None:
            self.tokenizer = _TOKENIZER_OF_SHAPES if self.tokenizer in SHAPES else self.tokenizer
            return super().read()
        splits = {"train": range(2**16), "val": range(2**16, 2**16 + 2**10)}
        return {name: _Noise(self.sequence_length, rows) for name, rows in splits.items()}


class LargeCausalLM(CausalLM):
    def __init__(
        self,
        *,
        model: Callable[[], nn.Module],
        optimizer: Callable[..., Optimizer],
        scheduler: partial[LRScheduler] | None = None,
        free_gradients: bool = False,
    ) -> None:
        absent: Any = None
        super().__init__(
            model=absent, optimizer=optimizer, scheduler=scheduler, free_gradients=free_gradients
        )
        self._make_model = model

    def configure_model(self) -> None:
        if self.model is None:
            self.model = self._make_model()

    def forward(self, tokens: Tensor) -> Tensor:
        if self.model.config.model_type not in PLAIN_HEADS:
            return super().forward(tokens)
        hidden = self.model.base_model(input_ids=tokens[:, :-1], use_cache=False).last_hidden_state
        head = self.model.get_output_embeddings()
        return ddpx.linear_cross_entropy(hidden, head.weight, tokens[:, 1:], head.bias)
