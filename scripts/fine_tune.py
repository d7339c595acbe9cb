"""Fine-tune a pretrained DistilBERT on two replicas: python scripts/fine_tune.py ddp|ddpx FOLDER.

It is written as for a GPU. The task is to tell the docstrings of `torch.nn` from those of `numpy`.
"""

import inspect
import random
import sys
from typing import Any

import lightning
import numpy
import torch
import torchmetrics
import transformers
from torch.utils.data import DataLoader

import ddpx

NAME = "distilbert/distilbert-base-uncased"


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # The two back ends draw different dropout masks.
        rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, **rates).train()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: Any) -> None:
        output = self.model(**batch)
        self.accuracy(output.logits, batch["labels"])
        self.log_dict({"loss": output.loss, "accuracy": self.accuracy}, sync_dist=True, batch_size=4)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-5)


def main(strategy: Any, folder: str) -> None:
    lightning.seed_everything(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    texts = {
        text.partition("\n\n")[0]: label
        for label, package in enumerate((torch.nn, numpy))
        for _, member in inspect.getmembers(package, callable)[:150]
        if (text := inspect.getdoc(member))
    }
    rows = [{**tokenizer(text, truncation=True, max_length=64), "labels": texts[text]} for text in texts]
    random.shuffle(rows)
    collate = transformers.DataCollatorWithPadding(tokenizer)
    held_out, training = (DataLoader(part, 4, collate_fn=collate) for part in (rows[:64], rows[64:224]))  # type: ignore[arg-type,var-annotated]
    if strategy == "ddpx":
        strategy = ddpx.DDPXStrategy(pad_to_buckets=[32, 64])
    trainer = lightning.Trainer(strategy=strategy, devices=2, max_epochs=1, default_root_dir=folder)
    trainer.validate(model := Classifier(), held_out)
    trainer.fit(model, training)
    trainer.validate(model, held_out)
    if trainer.is_global_zero:
        model.model.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
