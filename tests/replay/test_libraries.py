"""Steps as people write them with other libraries are replayed, with tracing's bits."""

import copy

import lightning as L
import torch
import torchmetrics
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

from tests.harness import assert_close, run_ranks
from tests.lightning.modules import TRACED, Classifier, loader, trainer


class Lora(L.LightningModule):
    """With dropout and activation checkpointing. It takes the labels out of its batch."""

    def __init__(self):
        import peft
        import transformers

        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=16, use_cache=False, **sizes)
        )
        model.gradient_checkpointing_enable()
        self.model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.3, task_type="CAUSAL_LM"))
        self.seen = []

    def training_step(self, batch, batch_idx):
        labels = batch.pop("labels")
        self.log("loss", loss := self.model(**batch, labels=labels).loss, prog_bar=True, batch_size=2)
        self.seen.append(loss.detach())
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert "labels" not in batch

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.1)

    def train_dataloader(self):
        from transformers import BatchEncoding

        def collate(rows):
            tokens = torch.stack(rows)
            return BatchEncoding(
                {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens + 0}
            )

        return DataLoader(torch.randint(16, (24, 6)), 2, collate_fn=collate)


class Adversarial(Classifier):
    """Two optimizers, one of them the user's own, a config object, a scheduler and an average of weights."""

    def __init__(self):
        from timm.utils import ModelEmaV3

        super().__init__()
        self.automatic_optimization, self.critic = False, nn.Linear(4, 1)
        self.config = OmegaConf.create({"loss": {"weight": 0.5}})
        self.average, self.seen = ModelEmaV3(self.net, decay=0.9), []
        self.metrics = torchmetrics.MetricCollection([torchmetrics.Accuracy("multiclass", num_classes=4)])

    def training_step(self, batch, batch_idx):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            noisy = torch.distributions.Normal(self(batch[0]), 0.1, validate_args=False).rsample()
            self.manual_backward(sign * self.config.loss.weight * self.critic(noisy).tanh().mean())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()
        self.average.update(self.net)
        self.log_dict(self.metrics(noisy, batch[1]), on_epoch=True)

    def on_train_batch_start(self, batch, batch_idx):
        self.config.loss.weight = 0.5 if batch_idx < 10 else 0.25

    def configure_optimizers(self):
        class Signs(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, closure):
                closure()
                for group in self.param_groups:
                    for each in group["params"]:
                        each.add_(each.grad.sign(), alpha=-group["lr"])

        first = torch.optim.Adam(self.net.parameters(), 0.1)
        return [first, Signs(self.critic.parameters(), {"lr": 0.01})], [
            torch.optim.lr_scheduler.CosineAnnealingLR(first, 40)
        ]

    def train_dataloader(self):
        return loader(64)


def replays(rank, make):
    L.seed_everything(0, verbose=False)
    start, outcomes = make(), []
    for strategy in (TRACED, {}):
        L.seed_everything(0, verbose=False)
        (fitter := trainer(strategy, 1)).fit(module := copy.deepcopy(start).train())
        outcomes.append((module.state_dict(), module.seen, dict(fitter.callback_metrics)))
    assert_close(*outcomes, 0)
    report = fitter.strategy.report()
    assert report["replayed_share"] >= 0.5 and not report["compiles"], report


def test_lora_with_checkpointing_and_dropout():
    run_ranks(replays, 1, Lora, join=False)


def test_manual_optimization_with_a_config_a_scheduler_and_an_average():
    run_ranks(replays, 1, Adversarial, join=False)
