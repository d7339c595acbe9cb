"""A small model that the checks train through a Trainer, and the same training in plain PyTorch."""

import logging
from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpx
from benchmarks.gpu.backends import BACKENDS, require_kind
from benchmarks.workloads import schedule

STEPS, BATCH, LENGTH, WIDTH, CLASSES = 8, 8, 16, 32, 5
# Between the steps' smallest and largest gradient norms, so that both clipping and averaging show.
CLIP_NORM = 0.7
DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@dataclass(frozen=True)
class Setup:
    backend: str
    ranks: int
    kind: str

    @property
    def options(self):
        return BACKENDS[self.backend].options

    @property
    def reference_device(self):
        """The XLA back end must not need torch's own CUDA kernels, and neither must its checks."""
        return "cuda" if self.kind == "gpu" and not BACKENDS[self.backend].is_xla else "cpu"


class Block(nn.Module):
    def __init__(self, attends, dropout):
        super().__init__()
        self.attends, self.norm, self.dropout = attends, nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.inner, self.outer = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        query, key, value = self.inner(self.norm(hidden)).unsqueeze(1).chunk(3, -1)
        if self.attends:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            mixed = query.tanh() * key + value
        return hidden + self.dropout(self.outer(mixed.squeeze(1)))


class Model(L.LightningModule):
    """With dropout it has no attention, whose backward pass on a GPU may add in any order."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(not dropout, dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES)  # An odd size, which ranks cannot split evenly.

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)

    def training_step(self, batch):
        logits = self(batch[0])
        self.computed_in = logits.dtype
        self.log("loss", loss := loss_of(logits, batch[1]))
        return loss

    def configure_optimizers(self):
        # With so large an epsilon the update depends on the gradients' scale, and little on their rounding.
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-2)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": schedule(optimizer), "interval": "step"},
        }

    def on_train_end(self):
        self.trained_on, self.final_weights = self.head.weight.device, weights_of(self)


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def weights_of(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def dataset(ranks):
    inputs = torch.randn(STEPS * BATCH * ranks, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[..., :CLASSES].argmax(-1))


def trainer_for(setup, options=None, **arguments):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(
        strategy=ddpx.DDPXStrategy(**{**setup.options, **(options or {})}),
        accelerator=setup.kind,
        devices=setup.ranks,
        plugins=[LightningEnvironment()],  # Looking for a cluster would start MPI, where mpi4py is installed.
        gradient_clip_val=CLIP_NORM,
        enable_model_summary=False,
        **quiet | {"max_epochs": 1} | arguments,
    )


def fit(setup, trainer, model, loader=None, **arguments):
    """Return the final weights."""
    trainer.fit(model, loader or DataLoader(dataset(setup.ranks), BATCH, shuffle=True), **arguments)
    require_kind(model.trained_on, setup.kind)
    return model.final_weights


def reference_weights(setup, precision):
    """One process and no ddpx: each step averages the gradients of the ranks' batches."""
    device, dtype = setup.reference_device, DTYPES[precision]
    model = Model().to(device)
    chosen = model.configure_optimizers()
    optimizer, scheduler = chosen["optimizer"], chosen["lr_scheduler"]["scheduler"]
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    for inputs, labels in DataLoader(dataset(setup.ranks), BATCH * setup.ranks):
        for rank in range(setup.ranks):
            own = slice(rank, None, setup.ranks)
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                loss = loss_of(model(inputs[own].to(device)), labels[own].to(device))
            scaler.scale(loss / setup.ranks).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
    return weights_of(model)
