"""Text classification with a pretrained transformers model."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from ddpx.errors import DDPXError

from .labelled_texts import TextSpec
from .pretrained import with_head
from .task import Task

Batch = dict[str, Tensor]


def text_classifier(*, name: str, spec: TextSpec) -> nn.Module:
    model = with_head("AutoModelForSequenceClassification", name, spec.classes, spec.names)
    positions = getattr(model.config, "max_position_embeddings", None)
    for table in (each for each in model.modules() if isinstance(each, nn.Embedding)):
        is_of_positions = table.num_embeddings == positions and table is not model.get_input_embeddings()
        if is_of_positions and table.padding_idx is not None:  # RoBERTa counts from the row after it.
            positions = table.num_embeddings - table.padding_idx - 1
    if 0 < (positions or 0) < spec.length:
        raise DDPXError(
            f"data.sequence_length={spec.length} is more than the {positions} positions of {name}."
        )
    model.config.pad_token_id = spec.pad_token  # A decoder finds each text's last token by it.
    model.config.problem_type = "single_label_classification"  # `pipeline` then applies a softmax.
    return model.train()


class TextClassify(Task):
    """`val/f1` is the macro average: each class counts the same, however rare it is."""

    def __init__(
        self,
        model: nn.Module,
        spec: TextSpec,
        optimizer: Callable[..., Optimizer],
        scheduler: partial[LRScheduler] | None = None,
    ) -> None:
        super().__init__(model, optimizer, scheduler)
        self.accuracy = MulticlassAccuracy(spec.classes, average="micro", validate_args=False)
        self.f1 = MulticlassF1Score(spec.classes, average="macro", validate_args=False)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(**{name: each for name, each in batch.items() if name != "labels"}).logits.float()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = functional.cross_entropy(self(batch), batch["labels"])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        logits, labels = self(batch), batch["labels"]
        self.log_mean("val/loss", functional.cross_entropy(logits, labels), len(labels))
        for name, metric in (("val/accuracy", self.accuracy), ("val/f1", self.f1)):
            metric.update(logits.argmax(1), labels)
            self.log(name, metric, prog_bar=True, batch_size=len(labels))

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        probability, prediction = self(batch).softmax(1).max(1)
        return {"prediction": prediction, "probability": probability, "label": batch["labels"]}
