"""Image classifiers, sized to the data by its `ImageSpec`."""

import logging
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from .data import ImageSpec

log = logging.getLogger(__name__)


def _conv(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    # Pooling first leaves the norm and the ReLU a quarter of the work.
    pooling = [nn.MaxPool2d(2)] if pool else []
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU())


def _head(spec: ImageSpec, channels: int, stride: int, dropout: float) -> nn.Sequential:
    features = channels * (spec.height // stride) * (spec.width // stride)
    return nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(features, spec.classes))


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_conv(channels, channels), _conv(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def convnet(*, spec: ImageSpec, width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        _conv(spec.channels, width), _conv(width, 2 * width, pool=True), _head(spec, 2 * width, 2, dropout)
    )


def small_resnet(*, spec: ImageSpec, width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        _conv(spec.channels, width, pool=True),
        _Residual(width),
        _conv(width, 2 * width, pool=True),
        _Residual(2 * width),
        _head(spec, 2 * width, 4, dropout),
    )


def torchvision_classifier(*, spec: ImageSpec, name: str) -> nn.Module:
    """An untrained torchvision model, with its own parameter names, that accepts the data's images."""
    from torchvision import models  # Takes a second that the other models need not pay.

    options = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    model = models.get_model(name, num_classes=spec.classes, **options)
    return fed_by(spec, model, name, *torchvision_sizes(name))


def torchvision_sizes(name: str) -> tuple[tuple[int, int], bool]:
    """The smallest images that the model takes, and whether it takes no others."""
    from torchvision import models

    if name.startswith(("vit_", "maxvit_")):
        return (224, 224), True  # Their position tables fix the size.
    return min(weights.meta["min_size"] for weights in models.get_model_weights(name)), False


def fed_by(spec: ImageSpec, model: nn.Module, name: str, least: Sequence[int], is_fixed: bool) -> nn.Module:
    """The model, which now resizes images that it cannot take, and repeats a grey channel."""
    size = (least[0], least[1]) if is_fixed else (max(spec.height, least[0]), max(spec.width, least[1]))
    if size != (spec.height, spec.width):
        log.info("%s cannot take %dx%d images: resizing them to %dx%d.", name, spec.height, spec.width, *size)
    model.fed_size = size  # type: ignore[assignment]  # An export records it.
    model.register_forward_pre_hook(partial(_as_rgb, size=size))
    return model


def _as_rgb(model: nn.Module, inputs: tuple[Tensor], size: tuple[int, int]) -> Tensor:
    (images,) = inputs
    if images.shape[2:] != size:
        images = functional.interpolate(images, size, mode="bilinear")
    return images.expand(-1, 3, -1, -1)
