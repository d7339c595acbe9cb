"""Images in a folder for each class, or synthetic ones when there is no folder."""

import collections
import logging
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.utils.data import Dataset
from torchvision.transforms import RandomResizedCrop

from ddpx.errors import DDPXError, listed

from .augmentation import Augmentation, Mixed, seeded
from .data import IMAGENET, ImageSpec, Indexed, RecipeData, printable
from .image_files import (
    Region,
    class_folders,
    images_at,
    list_images,
    read_region,
    training_folder,
    validation_folder,
)

log = logging.getLogger(__name__)

_Samples = list[tuple[str, int]]
_STANDARD = Augmentation()


def centre_share(size: int) -> float:
    """How much of an image's shorter side evaluation keeps, so that an export can crop alike."""
    return size / round(size * 256 / 224)


def square_crop(
    path: str,
    size: int,
    seed: int | None,
    content: bytes | None = None,
    augmentation: Augmentation = _STANDARD,
) -> Tensor:
    """A random one for training, augmented, or with no `seed` the centre."""

    def random_part(width: int, height: int) -> Region:
        shape = torch.empty(1, height, width, device="meta")
        areas = [augmentation.min_crop, 1.0]
        top, left, rows, columns = RandomResizedCrop.get_params(shape, areas, [3 / 4, 4 / 3])
        return (left, top, left + columns, top + rows), (size, size)

    def whole(width: int, height: int) -> Region:
        side, shorter = round(size / centre_share(size)), min(width, height)
        return (0, 0, width, height), (side * height // shorter, side * width // shorter)

    if seed is not None:
        with seeded(seed):
            return augmentation.of_crop(torch.from_numpy(read_region(path, random_part, content).copy()))
    pixels = read_region(path, whole, content)
    top, left = (round((side - size) / 2) for side in pixels.shape[1:])
    return torch.from_numpy(pixels[:, top : top + size, left : left + size].copy())


def _read(
    paths: np.ndarray, labels: np.ndarray, size: int, augmentation: Augmentation, row: int, seed: int | None
) -> tuple[Tensor, int]:
    return square_crop(os.fsdecode(paths[row]), size, seed, None, augmentation), int(labels[row])


def _files(samples: _Samples, size: int, augmentation: Augmentation = _STANDARD) -> Indexed:
    # In arrays, since a forked worker ends up with a copy of every Python object that it reads.
    paths, labels = np.array([os.fsencode(path) for path, _ in samples]), np.array([n for _, n in samples])
    return Indexed(range(len(samples)), partial(_read, paths, labels, size, augmentation))


def unlabelled_crops(location: str, size: int) -> tuple[Dataset, list[dict[str, Any]]]:
    paths = images_at(location)
    return _files([(path, 0) for path in paths], size), [{"file": path} for path in paths]


def _noise(images: Tensor, classes: int, row: int, seed: int | None) -> tuple[Tensor, int]:
    return images[row % len(images)], row % classes


class ImageFolder(RecipeData):
    """Reads `root/train/CLASS/` and `root/val/CLASS/`, or `root/CLASS/`. Labels follow the sorted names."""

    def __init__(
        self,
        *,
        root: str | None,
        batch_size: int,
        num_workers: int,
        image_size: int,
        val: str | None = None,
        classes: list[str] | None = None,
        **augmentation: Any,
    ) -> None:
        """`augmentation` has the fields of `Augmentation`."""
        super().__init__(source=root or "The synthetic set", batch_size=batch_size, num_workers=num_workers)
        self.root, self.image_size = Path(root) if root else None, image_size
        self.crop_pct, self.augmentation = centre_share(image_size), Augmentation(**augmentation)
        if urls := [each for each in (root, val) if each and "://" in each]:
            raise DDPXError(f"{urls[0]} is a URL, and an image folder is on a disk. Use data=image_stream.")
        self.val, self._given_classes = Path(val) if val else None, classes

    @cached_property
    def classes(self) -> list[str]:
        if self._given_classes:
            return self._given_classes
        if self.root is None:
            return [str(label) for label in range(1000)]
        return list(class_folders(training_folder(self.root))[0])

    @cached_property
    def spec(self) -> ImageSpec:
        size, names = self.image_size, tuple(self.classes)
        return ImageSpec(classes=len(names), height=size, width=size, **IMAGENET, names=names)

    def example_batch(self) -> tuple[Tensor, Tensor]:
        images, labels = super().example_batch()
        return images, one_hot(labels, self.spec.classes).float() if self.augmentation.mixes else labels

    def read_unlabelled(self, location: str) -> tuple[Dataset, list[dict[str, Any]]]:
        return unlabelled_crops(location, self.image_size)

    def read(self) -> dict[str, Dataset]:
        splits: dict[str, Any] = self._unmixed()
        if "train" in splits and self.augmentation.mixes:
            splits["train"] = Mixed(splits["train"], self.augmentation, self.spec.classes)
        return splits

    def _unmixed(self) -> dict[str, Indexed]:
        held_out = self.val or (self.root and validation_folder(self.root))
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
        train = self._scan(training_folder(self.root), is_training=True)
        if held_out:
            val = self._scan(held_out)
        else:
            val = train[::10]
            del train[::10]
            log.warning("%s has no val/ folder: holding out every tenth image (%d).", self.root, len(val))
        counts = collections.Counter(label for _, label in train)
        sizes = (f"{name} ({counts[label]:,})" for label, name in enumerate(self.classes))
        log.info("Classes, with their images for training: %s.", printable(listed(sizes)))
        return {
            "train": _files(train, self.image_size, self.augmentation),
            "val": _files(val, self.image_size),
        }

    def _scan(self, split: Path, is_training: bool = False) -> _Samples:
        labels = {name: label for label, name in enumerate(self.classes)}
        folders, skipped = class_folders(split)
        samples: _Samples = []
        for name, folder in folders.items():
            if name not in labels:
                raise DDPXError(f"{folder} is a class that train/ does not have.")
            images, others = list_images(folder)
            if not images and is_training:
                raise DDPXError(f"The class folder {folder} holds no images.")
            samples += [(path, labels[name]) for path in images]
            skipped += others
        if not samples:
            raise DDPXError(f"{split} holds no images.")
        if skipped:
            count = len(skipped)
            log.warning(
                f"Skipping files that are not images in a class folder: {count}, such as {skipped[0]}."
            )
        if missing := sorted(set(range(len(labels))) - {label for _, label in samples}):
            log.warning(
                f"{split} has no images of {len(missing)} classes, such as {self.classes[missing[0]]}."
            )
        return samples
