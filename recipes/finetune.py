"""Fine-tuning of a pretrained causal language model on packed documents, whole or with LoRA."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from ddpx.data.documents import IGNORED
from ddpx.errors import DDPXError
from ddpx.host.imports import require

from . import packed
from .causal_lm import CausalLM
from .documents import Documents
from .large_lm import language_model
from .packed import Batch

log = logging.getLogger(__name__)
# To try packing at, where the data does not say.
_USUAL_LENGTH = 512


def _refuse_unused_targets(model: Any, targets: list[str], name: str) -> None:
    """peft raises only if no target matches. It may map experts' layers to their fused parameters."""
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
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora_rank,
        lora_alpha=lora_alpha or 2 * lora_rank,
        lora_dropout=lora_dropout,
        target_modules=lora_targets or "all-linear",
    )
    try:
        model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise DDPXError(f"model.lora_targets={lora_targets}: {error}") from error
    _refuse_unused_targets(model, lora_targets or [], name)
    log.info("LoRA trains {:,} of {:,} parameters.".format(*model.get_nb_trainable_parameters()))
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


class FineTune(CausalLM):
    """The loss is the mean over all labelled tokens of an update, on all replicas."""

    def __init__(
        self,
        model: Callable[[], nn.Module],
        optimizer: Callable[..., Optimizer],
        scheduler: partial[LRScheduler] | None = None,
    ) -> None:
        super().__init__(model, optimizer, scheduler)
        self.held_out_loss = _MeanOverTokens()
        self._batching, self._length = packed.Batching(), 0
        self._kernels_tried_for: tuple[torch.device, str] | None = None

    def configure_model(self) -> None:
        super().configure_model()
        data = getattr(self._trainer, "datamodule", None)
        if isinstance(data, Documents):
            length = data.spec
        else:
            positions = getattr(self.plain_model.config, "max_position_embeddings", None) or _USUAL_LENGTH
            length = self._length or min(positions, _USUAL_LENGTH)
        if length != self._length:
            self._batching, self._length = packed.try_batching(self.plain_model, length), length
            if self._batching.why_not_packed:
                log.info("Documents are not packed for this model, since %s.", self._batching.why_not_packed)
            if not self._batching.takes_padding:
                log.info("Padding would change this model's logits, so each document has a shape of its own.")
        if isinstance(data, Documents):
            data.arrange(not self._batching.why_not_packed, self._batching.position_limit)

    def _try_kernels(self) -> None:
        """The model is on its device only when a loop starts."""
        setting = self.plain_model.device, self.trainer.precision
        if self._batching.why_not_packed or setting == self._kernels_tried_for:
            return
        self._kernels_tried_for = setting
        with self.trainer.precision_plugin.forward_context():
            kernel = packed.try_kernels(self.plain_model, self._batching.position_limit or self._length)
        if kernel:
            log.info("Packed documents take the attention kernel %s, which needs no mask.", kernel)

    on_train_start = on_validation_start = on_predict_start = _try_kernels

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        return packed.marked_for_kernel(self.plain_model, batch)

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        calls = self._batching.calls(self.plain_model, batch)
        totals, of_router = zip(*(self.summed_loss(*each) for each in calls), strict=True)
        return torch.stack(totals).sum(), None if of_router[0] is None else torch.stack(of_router).mean()

    def forward(self, batch: Batch) -> Tensor:
        """The sum of the labelled tokens' losses."""
        return self._losses(batch)[0]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        total, of_router = self._losses(batch)
        self.log("train/loss", total * batch["batch_factor"], prog_bar=True, sync_dist=True)
        if of_router is None:
            return total * batch["update_factor"]
        self.log("train/router_loss", of_router, sync_dist=True)
        return total * batch["update_factor"] + of_router

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.held_out_loss.update(self(batch), (batch["labels"] != IGNORED).sum())
        self.log("val/loss", self.held_out_loss, prog_bar=True)

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        totals, tokens = [], (batch["labels"] != IGNORED).sum(1)
        for inputs, labels in self._batching.calls(self.plain_model, batch):
            logits = self.plain_model(**inputs).logits.float().flatten(0, 1)
            losses = nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
            totals.append(losses.view_as(labels).sum(1))
        return {"source": batch["source"], "loss": torch.cat(totals) / tokens, "tokens": tokens}
