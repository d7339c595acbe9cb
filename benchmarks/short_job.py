"""A user's own script of half a minute: epochs, validation, short last batches and checkpoints."""

import sys
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

_EPOCHS, _BATCH = 3, 32


class _Encoder(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        sizes: Any = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
        config = transformers.BertConfig(vocab_size=8000, num_attention_heads=4, num_labels=10, **sizes)
        self.model = transformers.BertForSequenceClassification(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, attention_mask=(tokens > 0).long()).logits


class _Task(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any) -> Tensor:
        self.log("loss", loss := nn.functional.cross_entropy(self.model(batch[0]), batch[1]), prog_bar=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 3e-4)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main(name: str, strategy: str) -> None:
    if strategy != "ddp":
        import ddpx  # noqa: F401
    lightning.seed_everything(0)
    model: nn.Module
    if name == "encoder":
        model, inputs = _Encoder(), torch.randint(1, 8000, (900, 64))
        inputs *= torch.arange(64) < torch.randint(16, 65, (len(inputs), 1))
    else:
        import torchvision

        model, inputs = torchvision.models.mobilenet_v3_small(num_classes=10), torch.randn(1900, 3, 96, 96)
    rows = TensorDataset(inputs, torch.randint(10, inputs.shape[:1]))
    training, validation = torch.utils.data.random_split(rows, [0.85, 0.15])
    trainer = lightning.Trainer(
        strategy=strategy, accelerator="cpu", devices=1, max_epochs=_EPOCHS, gradient_clip_val=1.0
    )
    trainer.fit(_Task(model), DataLoader(training, _BATCH, shuffle=True), DataLoader(validation, _BATCH))


if __name__ == "__main__":
    main(*sys.argv[1:])
