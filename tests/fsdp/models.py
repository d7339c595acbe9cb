"""Small models with blocks, of sizes that no number of ranks divides."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.lightning.modules import Evaluated, warm_up


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 11), nn.Linear(11, 7, bias=False)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def reset_parameters(self):
        nn.init.constant_(self.scale, 0.5)

    def forward(self, hidden):
        return hidden + self.scale * self.down(F.gelu(self.up(self.norm(hidden))))


class Network(nn.Module):
    """Its last layer is its first, used outside that layer's forward."""

    def __init__(self):
        super().__init__()
        self.first, self.shift = nn.Linear(8, 7), nn.Parameter(torch.randn(1, 1, 7))
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].down.requires_grad_(False)
        self.register_buffer("offset", torch.arange(4.0))

    def reset_parameters(self):
        nn.init.trunc_normal_(self.shift)
        self.shift.data[..., 0].zero_()
        self.offset.copy_(torch.arange(4.0))

    def forward(self, inputs):
        hidden = self.first(inputs) + self.shift[0]
        for block in self.blocks:
            hidden = block(hidden)
        return (hidden @ self.first.weight)[:, :4] + self.offset


class Blocks(Evaluated):
    def layers(self):
        return Network()

    def configure_optimizers(self):
        matrices, others = ([p for p in self.parameters() if (p.dim() > 1) == big] for big in (True, False))
        groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 0.02}]
        return warm_up(torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, eps=1e-4))
