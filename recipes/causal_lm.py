"""Fine-tuning of a Hugging Face causal language model."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddpx import linear_cross_entropy
from ddpx.errors import DDPXError

from .task import Task

# Their logits are the head's product and nothing more. Others scale or cap them.
_PLAIN_HEADS = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "gpt_neox", "phi3", "olmo2")


def _refuse_adapter(name: str) -> None:
    """Looks only at local files. A name on the hub has them once an attempt to load it has been made."""
    from transformers.utils import find_adapter_config_file

    try:
        file = find_adapter_config_file(name, local_files_only=True)
        config = json.loads(Path(file).read_bytes()) if file else None
    except (OSError, ValueError):  # Loading names the fault.
        return
    if config is not None:
        targets = config.get("target_modules")
        targets = f"[{','.join(targets)}]" if isinstance(targets, list) else "null"
        folder = name if Path(name).is_dir() else "ITS_FOLDER"
        raise DDPXError(
            f"{name} is an adapter, not a whole model. Merge it first, or train it further with "
            f"model.pretrained={config.get('base_model_name_or_path')} init_from={folder} "
            f"model.lora_rank={config.get('r')} model.lora_alpha={config.get('lora_alpha')} "
            f"model.lora_targets={targets}"
        )


def load_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """Load a model or tokenizer from a folder or from the Hugging Face hub."""
    import transformers

    # transformers would complain that it is no valid name on the hub.
    if name.startswith(("/", ".")) and not Path(name).exists():
        raise DDPXError(f"{auto_class} cannot load {name!r}: there is no such folder.")
    is_model = auto_class.startswith(("AutoModel", "AutoConfig"))
    if is_model:
        _refuse_adapter(name)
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
        if is_model:
            _refuse_adapter(name)


def load_tokenizer(name: str) -> Any:
    tokenizer = load_pretrained("AutoTokenizer", name)
    # Given only a model's config, transformers makes one to which every word is unknown.
    if len(tokenizer) - len(set(tokenizer.all_special_ids)) < 2:
        raise DDPXError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    return tokenizer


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


def _router_loss(model: Any, output: Any) -> Tensor | None:
    """The loss that balances experts, times its weight, if the model's config asks for one."""
    if not isinstance(loss := output.get("aux_loss"), Tensor):
        return None
    owners, names = (model, model.config.get_text_config()), ("router_aux_loss_coef", "aux_loss_coef")
    weights = (getattr(each, name, None) for each in owners for name in names)
    return loss * next(each for each in weights if each is not None)


class CausalLM(Task):
    """Predicts each next token. A model that is made in `configure_model` need not fit one device."""

    def configure_model(self) -> None:
        if self.model is None:
            self.model = self._make_model()

    @property
    def plain_model(self) -> Any:
        """peft changes the layers in place, so its wrapper has nothing to add."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def summed_loss(self, inputs: dict[str, Any], labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The sum of the labelled tokens' losses, and the router's loss if there is one."""
        model = self.plain_model
        head = model.get_output_embeddings()
        if model.config.model_type in _PLAIN_HEADS and type(head) is nn.Linear:
            hidden = model.base_model(**inputs).last_hidden_state
            return linear_cross_entropy(hidden, head.weight, labels, head.bias, reduction="sum"), None
        output = model(**inputs)
        total = functional.cross_entropy(
            output.logits.float().flatten(0, 1), labels.flatten(), reduction="sum"
        )
        return total, _router_loss(model, output)

    def forward(self, tokens: Any) -> Tensor:
        """The mean loss of a token."""
        labels = tokens[:, 1:]
        return self.summed_loss({"input_ids": tokens[:, :-1], "use_cache": False}, labels)[0] / labels.numel()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log_mean("val/loss", self(batch), len(batch))

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        return {"loss": torch.stack([self(sequence[None]) for sequence in batch])}

    def on_validation_epoch_end(self) -> None:
        # The exponential of the mean over all replicas, which a mean of perplexities is not.
        self.log("val/perplexity", self.trainer.callback_metrics["val/loss"].exp(), prog_bar=True)
