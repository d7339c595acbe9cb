"""torchvision's augmentations, run in the loader's workers.

Each draws from the sample's own seed, so a resumed run sees the same pixels. The device gets batches of one
shape and type whatever was drawn, so nothing compiles again.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate
from torchvision.transforms import v2

from .data import IMAGENET, Draw, Indexed

# torchvision erases normalized images with 0, which is the mean colour.
_MEAN_COLOUR = [round(255 * each) for each in IMAGENET["mean"]]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """torchvision draws from the global generator, which dropout uses too."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The defaults are ImageNet's standard ones."""

    # The least share of an image's area that a random crop keeps.
    min_crop: float = 0.08
    flip: bool = True
    # RandAugment's magnitude.
    rand_augment: int | None = None
    # The probability of erasing a rectangle.
    erasing: float = 0.0
    # The alpha of each one's Beta distribution, or 0 for none.
    mixup: float = 0.0
    cutmix: float = 0.0

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def of_crop(self, image: Tensor) -> Tensor:
        if torch.rand(1) < 0.5 and self.flip:
            image = image.flip(-1)
        if self.rand_augment is not None:
            bilinear = v2.InterpolationMode.BILINEAR
            image = v2.RandAugment(magnitude=self.rand_augment, interpolation=bilinear)(image)
        return v2.RandomErasing(self.erasing, value=_MEAN_COLOUR)(image) if self.erasing else image

    def of_batch(self, images: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """Mixup or CutMix, with equal chances if both are on. Each label becomes a row of probabilities."""
        alphas = {v2.MixUp: self.mixup, v2.CutMix: self.cutmix}
        mix = v2.RandomChoice(
            [kind(alpha=float(each), num_classes=classes) for kind, each in alphas.items() if each]
        )
        images, labels = mix(images.float(), labels)
        return images.round().to(torch.uint8), labels


@dataclass(eq=False)
class Mixed(Dataset):
    """Mixes the samples of a batch. A loader asks for them together, with their seeds."""

    samples: Indexed
    augmentation: Augmentation
    classes: int

    def __len__(self) -> int:
        return len(self.samples)

    def __getitems__(self, draws: list[Draw]) -> list[tuple[Tensor, Tensor]]:
        images, labels = default_collate([self.samples[draw] for draw in draws])
        with seeded(draws[0].seed + 1):  # The seed itself has chosen that image's crop.
            return list(zip(*self.augmentation.of_batch(images, labels, self.classes), strict=True))
