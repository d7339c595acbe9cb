"""Fine-tuning of a pretrained causal language model on packed documents, whole or with LoRA."""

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
from ddpx.data.documents import IGNORED
from ddpx.errors import DDPXError
from ddpx.host.imports import require

from .documents import Documents
from .large_lm import PLAIN_HEADS, LargeCausalLM, language_model
from .packed import inputs_of, why_not_packed

log = logging.getLogger(__name__)
Batch = dict[str, Any]
# To try packing at, where the data does not say.
_USUAL_LENGTH = 512


def _refuse_unused_targets(model: Any, targets: list[str], name: str) -> None:
    """peft is content if any one matches. It takes the names of experts' layers for their fused weights'."""
    adapted = [f".{each}" for each in model.base_model.targeted_module_names]
    unused = [each for each in targets if not any(layer.endswith(f".{each}") for layer in adapted)]
    if unused and not model.base_model.targeted_parameter_names:
        raise DDPXError(f"model.lora_targets has {', '.join(unused)}, and {name} has no such layer.")


def pretrained_lm(
    *,
    name: str,
    spec: int,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: list[str] | None = None,
) -> nn.Module:
    if lora_rank is None and (lora_alpha is not None or lora_dropout or lora_targets is not None):
        raise DDPXError("The model's other LoRA settings need model.lora_rank.")
    if lora_alpha is not None and lora_alpha <= 0:
        raise DDPXError(f"model.lora_alpha={lora_alpha} would leave nothing to learn. It must be above 0.")
    if lora_targets is not None and not lora_targets:
        raise DDPXError("model.lora_targets is empty. Name layers, or set it to null for all linear ones.")
    model = language_model(name=name, spec=spec)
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
    _refuse_unused_targets(model, lora_targets or [], name)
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
        self._why_not_packed: str | None = None

    def configure_model(self) -> None:
        is_new = self.model is None
        super().configure_model()
        data = getattr(self._trainer, "datamodule", None)
        if is_new:
            positions = getattr(self._plain_model.config, "max_position_embeddings", None) or _USUAL_LENGTH
            length = data.spec if isinstance(data, Documents) else min(positions, _USUAL_LENGTH)
            self._why_not_packed = why_not_packed(self._plain_model, length)
            if self._why_not_packed:
                log.info("Documents are not packed for this model, since %s.", self._why_not_packed)
        if self._why_not_packed and isinstance(data, Documents):
            data.unpack()

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        if self._why_not_packed and "position_ids" in batch:
            raise DDPXError(
                f"This model cannot take packed documents: {self._why_not_packed}. Give the Trainer the data "
                "module, or call its unpack()."
            )
        return inputs_of(self._plain_model, batch)

    def _token_losses(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """And the loss that balances experts, with its weight, if the model's config asks for one."""
        model, labels = self._plain_model, batch["labels"]
        output = model(**self._inputs(batch))
        losses = functional.cross_entropy(
            output.logits.float().flatten(0, 1), labels.flatten(), reduction="none"
        )
        if not isinstance(balance := output.get("aux_loss"), Tensor):
            return losses.view_as(labels), None
        owners = model, model.config.get_text_config()
        weights = (
            getattr(each, name, None) for each in owners for name in ("router_aux_loss_coef", "aux_loss_coef")
        )
        return losses.view_as(labels), balance * next(each for each in weights if each is not None)

    @property
    def _plain_model(self) -> Any:
        """peft changes the layers in place, so its wrapper has nothing to add."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        model = self._plain_model
        head = model.get_output_embeddings()
        if model.config.model_type not in PLAIN_HEADS or type(head) is not nn.Linear:
            losses, balance = self._token_losses(batch)
            return losses.sum(), balance
        hidden = model.base_model(**self._inputs(batch)).last_hidden_state
        return ddpx.linear_cross_entropy(
            hidden, head.weight, batch["labels"], head.bias, reduction="sum"
        ), None

    def forward(self, batch: Batch) -> Tensor:  # type: ignore[override]
        """The sum of the labelled tokens' losses."""
        return self._losses(batch)[0]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:  # type: ignore[override]
        total, balance = self._losses(batch)
        self.log("train/loss", total * batch["batch_factor"], prog_bar=True, sync_dist=True)
        if balance is None:
            return total * batch["update_factor"]
        self.log("train/router_loss", balance, sync_dist=True)
        return total * batch["update_factor"] + balance

    def validation_step(self, batch: Batch, batch_idx: int) -> None:  # type: ignore[override]
        self.held_out_loss.update(self(batch), (batch["labels"] != IGNORED).sum())
        self.log("val/loss", self.held_out_loss, prog_bar=True)

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:  # type: ignore[override]
        tokens = (batch["labels"] != IGNORED).sum(1)
        loss = self._token_losses(batch)[0].sum(1) / tokens
        return {"source": batch["source"], "loss": loss, "tokens": tokens}
