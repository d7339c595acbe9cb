"""The exported steps in plain PyTorch: what ddpx traces, and what `run.py` sets beside the graphs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _convolutions() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5, 2, 2, bias=False), nn.BatchNorm2d(32), nn.SiLU()),
        *(nn.Conv2d(32, 64, 3, padding=2, dilation=2, groups=4), nn.GELU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(64, 64, 3, 2, 1, groups=64), nn.GroupNorm(8, 64)),
        *(nn.ConvTranspose2d(64, 32, 3, 2, 1, output_padding=1), nn.Tanh()),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


def _resnet50() -> nn.Module:
    from torchvision.models import resnet50

    return resnet50()


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in self.attend(x).chunk(3, -1)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mix(x)


class _Decoder(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(tokens) + self.places.weight)
        return torch.einsum("btw,vw->btv", hidden, self.tokens.weight)


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    # Tokens if it has two dimensions, and otherwise images.
    batch: tuple[int, ...]
    classes: int
    # Too slow on a CPU, so eager's results are computed on the device that runs the graph.
    is_large: bool = False


_SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
# With the usual epsilon, Adam's first steps are signs, which hide how exact the gradient was.
_ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
CASES = {
    "convolutions": Case(_convolutions, _SGD, (8, 3, 32, 32), 10),
    "decoder": Case(partial(_Decoder, 256, 32, 128, 2), _ADAMW, (4, 32), 256),
    "resnet50": Case(_resnet50, _SGD, (64, 3, 224, 224), 1000, is_large=True),
    "gpt2": Case(partial(_Decoder, 50304, 512, 768, 12), _ADAMW, (16, 512), 50304, is_large=True),
}


def build(
    case: Case, values: Mapping[str, Any], device: Any, precision: str
) -> tuple[nn.Module, list[Tensor]]:
    """The model and its batch. `values` has an array for each parameter, for "inputs" and for "targets"."""
    with torch.device("meta"):
        model = case.build()
    for module in model.to_empty(device="cpu").modules():
        getattr(module, "reset_running_stats", lambda: None)()
    for name, parameter in model.named_parameters():
        parameter.data = torch.tensor(values[name])
    dtype = torch.float64 if precision == "float64" else torch.float32
    batch = [torch.tensor(values[name]) for name in ("inputs", "targets")]
    return model.to(device, dtype), [x.to(device, dtype if x.is_floating_point() else None) for x in batch]


def loss_of(model: Callable[[Tensor], Tensor], inputs: Tensor, targets: Tensor, precision: str) -> Tensor:
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=precision == "bf16-mixed"):
        return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def update(loss: Tensor, parameters: Iterable[Tensor], optimizer: torch.optim.Optimizer) -> Tensor:
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
