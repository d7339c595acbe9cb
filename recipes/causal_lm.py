"""Fine-tuning of a Hugging Face causal language model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddpx.errors import DDPXError

from .task import Task


def load_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """Load a model or tokenizer from a folder or from the Hugging Face hub."""
    import transformers

    if (
        name.startswith(("/", ".")) and not Path(name).exists()
    ):  # transformers would find fault with the name.
        raise DDPXError(f"{auto_class} cannot load {name!r}: there is no such folder.")
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    if options.get("output_loading_info"):  # The caller says what matters of it.
        transformers.logging.set_verbosity_error()
    try:
        return getattr(transformers, auto_class).from_pretrained(name, **options)
    except (OSError, ValueError, RuntimeError) as error:
        tried = "" if Path(name).exists() else "there is no such folder, and as a name on the hub: "
        raise DDPXError(f"{auto_class} cannot load {name!r}: {tried}{str(error).splitlines()[0]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def pretrained(*, name: str, spec: int) -> nn.Module:
    # Weights saved in half precision would otherwise train in it, whatever trainer.precision says.
    model, found = load_pretrained(
        "AutoModelForCausalLM", name, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(found["missing_keys"]):  # transformers would give them random values.
        raise DDPXError(f"The weights of {name} lack {', '.join(missing)}.")
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions and spec > positions:
        raise DDPXError(f"data.sequence_length={spec} is more than the {positions} positions of {name}.")
    return model.train()


class CausalLM(Task):
    """Predicts each next token."""

    model: Any

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of a token."""
        # With no cache, or with a mask, transformers reads values to choose a path, which stalls the device.
        logits = self.model(input_ids=tokens[:, :-1], use_cache=True).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss = self(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log_mean("val/loss", self(batch), len(batch))

    def predict_step(self, batch: Tensor, batch_idx: int) -> dict[str, Tensor]:
        return {"loss": torch.stack([self(sequence[None]) for sequence in batch])}

    def on_validation_epoch_end(self) -> None:
        # The exponential of the mean over all replicas, which a mean of perplexities is not.
        self.log("val/perplexity", self.trainer.callback_metrics["val/loss"].exp(), prog_bar=True)
