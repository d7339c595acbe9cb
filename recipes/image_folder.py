"""Images in ImageNet's layout, with its standard augmentation, or synthetic ones when there is no folder."""

import logging
import os
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import RandomResizedCrop

from ddpx.errors import DDPXError

from .data import IMAGENET, ImageSpec, Indexed, RecipeData
from .image_files import Region, class_folders, list_images, read_region

log = logging.getLogger(__name__)

_Samples = list[tuple[str, int]]


def centre_share(size: int) -> float:
    """How much of an image's shorter side evaluation keeps, so that an export can crop alike."""
    return size / round(size * 256 / 224)


def square_crop(path: str, size: int, seed: int | None, content: bytes | None = None) -> Tensor:
    """A random one for training, flipped half of the time, or with no `seed` the centre."""

    def random_part(width: int, height: int) -> Region:
        shape = torch.empty(1, height, width, device="meta")
        top, left, rows, columns = RandomResizedCrop.get_params(shape, [0.08, 1.0], [3 / 4, 4 / 3])
        return (left, top, left + columns, top + rows), (size, size)

    def whole(width: int, height: int) -> Region:
        side, shorter = round(size / centre_share(size)), min(width, height)
        return (0, 0, width, height), (side * height // shorter, side * width // shorter)

    if seed is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            pixels = read_region(path, random_part, content)
            pixels = pixels[..., ::-1] if torch.rand(1) < 0.5 else pixels
    else:
        pixels = read_region(path, whole, content)
        top, left = (round((side - size) / 2) for side in pixels.shape[1:])
        pixels = pixels[:, top : top + size, left : left + size]
    return torch.from_numpy(pixels.copy())


def _read(paths: np.ndarray, labels: np.ndarray, size: int, row: int, seed: int | None) -> tuple[Tensor, int]:
    return square_crop(os.fsdecode(paths[row]), size, seed), int(labels[row])


def _files(samples: _Samples, size: int) -> Dataset:
    # In arrays, since a forked worker ends up with a copy of every Python object that it reads.
    paths, labels = np.array([os.fsencode(path) for path, _ in samples]), np.array([n for _, n in samples])
    return Indexed(range(len(samples)), partial(_read, paths, labels, size))


def _noise(images: Tensor, classes: int, row: int, seed: int | None) -> tuple[Tensor, int]:
    return images[row % len(images)], row % classes


class ImageFolder(RecipeData):
    """Reads `root/train/CLASS/` and `root/val/CLASS/`. Labels follow the sorted names under `train/`."""

    def __init__(
        self,
        *,
        root: str | None,
        batch_size: int,
        num_workers: int,
        image_size: int,
        val: str | None = None,
        classes: list[str] | None = None,
    ) -> None:
        super().__init__(source=root or "The synthetic set", batch_size=batch_size, num_workers=num_workers)
        self.root, self.image_size = Path(root) if root else None, image_size
        self.crop_pct = centre_share(image_size)
        if urls := [each for each in (root, val) if each and "://" in each]:
            raise DDPXError(f"{urls[0]} is a URL, and an image folder is on a disk. Use data=image_stream.")
        self.val, self._given_classes = Path(val) if val else None, classes

    @cached_property
    def classes(self) -> list[str]:
        if self._given_classes:
            return self._given_classes
        if self.root is None:
            return [str(label) for label in range(1000)]
        if not (self.root / "train").is_dir():
            cause = "has no train/ folder" if self.root.is_dir() else "is not a folder"
            raise DDPXError(
                f"data.root={self.root} {cause}. Images go in train/CLASS/ and val/CLASS/ under it."
            )
        return list(class_folders(self.root / "train")[0])

    @cached_property
    def spec(self) -> ImageSpec:
        return ImageSpec(classes=len(self.classes), height=self.image_size, width=self.image_size, **IMAGENET)

    def read(self) -> dict[str, Dataset]:
        held_out = self.val or (self.root / "val" if self.root and (self.root / "val").is_dir() else None)
        if held_out and not self.will_train:
            return {"val": _files(self._scan(held_out), self.image_size)}
        if self.root is None:
            if self.val:
                raise DDPXError("data.val is set, but data.root is not.")
            log.warning("No data.root: using synthetic images, so the accuracy means nothing.")
            shape, generator = (64, 3, self.image_size, self.image_size), torch.Generator().manual_seed(0)
            images = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
            noise = partial(_noise, images, len(self.classes))
            return {"train": Indexed(range(1_281_167), noise), "val": Indexed(range(50_000), noise)}
        train = self._scan(self.root / "train")
        if held_out:
            val = self._scan(held_out)
        else:
            val = train[::10]
            del train[::10]
            log.warning("%s has no val/ folder: holding out every tenth image (%d).", self.root, len(val))
        return {"train": _files(train, self.image_size), "val": _files(val, self.image_size)}

    def _scan(self, split: Path) -> _Samples:
        labels = {name: label for label, name in enumerate(self.classes)}
        folders, skipped = class_folders(split)
        samples: _Samples = []
        for name, folder in folders.items():
            if name not in labels:
                raise DDPXError(f"{folder} is a class that train/ does not have.")
            images, others = list_images(folder)
            if not images and split.name == "train":
                raise DDPXError(f"The class folder {folder} holds no images.")
            samples += [(path, labels[name]) for path in images]
            skipped += others
        if not samples:
            raise DDPXError(f"{split} holds no images.")
        if skipped:
            count = len(skipped)
            log.warning(
                f"Skipping {count} files that are not images in a class folder, such as {skipped[0]}."
            )
        if missing := sorted(set(range(len(labels))) - {label for _, label in samples}):
            log.warning(
                f"{split} has no images of {len(missing)} classes, such as {self.classes[missing[0]]}."
            )
        return samples
