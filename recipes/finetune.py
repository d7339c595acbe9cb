"""Fine-tuning of a pretrained causal language model on packed documents, whole or with LoRA."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

import ddpx
from ddpx.errors import DDPXError

from .documents import IGNORED
from .large_lm import PLAIN_HEADS, LargeCausalLM, language_model
from .pretrained import require

log = logging.getLogger(__name__)
Batch = dict[str, Any]


def _require_separable(model: Any, name: str, length: int) -> None:
    """One mask and the positions must be all that carries anything from one document to the next."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if (
        kinds
        or "position_ids" not in inspect.signature(model.forward).parameters
        or getattr(model, "_is_stateful", False)
    ):
        raise DDPXError(
            f"{name} cannot keep packed documents apart: it takes no positions, or is not all attention."
        )
    if (window := getattr(config, "sliding_window", None)) and window < length:
        raise DDPXError(
            f"{name} attends to {window} tokens at most. Set data.sequence_length to that, or less."
        )


def pretrained_lm(
    *,
    name: str,
    spec: int,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: list[str] | None = None,
) -> nn.Module:
    if lora_rank is None and (lora_alpha or lora_dropout or lora_targets):
        raise DDPXError("The model's other LoRA settings need model.lora_rank.")
    model = language_model(name=name, spec=spec)
    _require_separable(model, name, spec)
    if lora_rank is None:
        return model
    peft = require("peft", "finetune")
    settings = {"r": lora_rank, "lora_alpha": lora_alpha or 2 * lora_rank, "lora_dropout": lora_dropout}
    try:
        model = peft.get_peft_model(
            model,
            peft.LoraConfig(task_type="CAUSAL_LM", target_modules=lora_targets or "all-linear", **settings),
        )
    except ValueError as error:
        raise DDPXError(f"model.lora_targets={lora_targets}: {error}") from error
    log.info(
        "LoRA trains %s of %s parameters.", *(f"{count:,}" for count in model.get_nb_trainable_parameters())
    )
    return model.train()


class _MeanOverTokens(Metric):
    """torchmetrics' own mean either reads each value to look for NaN, or drops the weights."""

    total: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("tokens", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, total: Tensor, tokens: Tensor) -> None:
        self.total, self.tokens = self.total + total, self.tokens + tokens

    def compute(self) -> Tensor:
        return self.total / self.tokens


class FineTune(LargeCausalLM):
    """The loss is the mean over all labelled tokens of an update, on all replicas."""

    def __init__(
        self,
        *,
        model: Callable[[], nn.Module],
        optimizer: Callable[..., Optimizer],
        scheduler: partial[LRScheduler] | None = None,
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, scheduler=scheduler)
        self.held_out_loss = _MeanOverTokens()

    def _inputs(self, model: Any, batch: Batch) -> dict[str, Any]:
        positions = batch["position_ids"]
        documents = (positions == 0).cumsum(1)
        mask = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
        if model.config._attn_implementation != "sdpa":  # The others add their mask to the scores.
            mask = torch.where(mask, 0.0, torch.finfo(model.dtype).min).to(model.dtype)
        return {
            "input_ids": batch["input_ids"],
            "position_ids": positions,
            "attention_mask": mask,
            "use_cache": False,
        }

    def _token_losses(self, model: Any, batch: Batch) -> Tensor:
        logits = model(**self._inputs(model, batch)).logits.float()
        labels = batch["labels"]
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(
            labels
        )

    @property
    def _plain_model(self) -> Any:
        """peft changes the layers in place, so its wrapper has nothing to add."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def forward(self, batch: Batch) -> Tensor:  # type: ignore[override]
        """The sum of the labelled tokens' losses."""
        model = self._plain_model
        head = model.get_output_embeddings()
        if model.config.model_type not in PLAIN_HEADS or type(head) is not nn.Linear:
            return self._token_losses(model, batch).sum()
        hidden = model.base_model(**self._inputs(model, batch)).last_hidden_state
        return ddpx.linear_cross_entropy(hidden, head.weight, batch["labels"], head.bias, reduction="sum")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:  # type: ignore[override]
        total = self(batch)
        self.log("train/loss", total * batch["batch_factor"], prog_bar=True, sync_dist=True)
        return total * batch["update_factor"]

    def validation_step(self, batch: Batch, batch_idx: int) -> None:  # type: ignore[override]
        self.held_out_loss.update(self(batch), (batch["labels"] != IGNORED).sum())
        self.log("val/loss", self.held_out_loss, prog_bar=True)

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:  # type: ignore[override]
        tokens = (batch["labels"] != IGNORED).sum(1)
        loss = self._token_losses(self._plain_model, batch).sum(1) / tokens
        return {"source": batch["source"], "loss": loss, "tokens": tokens}
