"""The image recipes' input pipeline beside torchvision's reference one, on one core."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torchvision
from ddpx.recipes.data import Draw
from ddpx.recipes.image_folder import ImageFolder
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import default_collate
from torchvision import transforms

from benchmarks.runner import Record, take_turns

_SIZES = ((500, 375), (2000, 1500))  # ImageNet's usual one, and a camera's.
_BATCH = 64
_NORMALIZED = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
_REFERENCE = {
    "train": [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *_NORMALIZED],
    "val": [transforms.Resize(256), transforms.CenterCrop(224), *_NORMALIZED],
}


class _Loader:
    def __init__(self, dataset: torch.utils.data.Dataset, draws: bool) -> None:
        self._dataset, self._draws = dataset, draws
        self.seconds: list[float] = []

    def take_turn(self) -> float:
        first, started = _BATCH * len(self.seconds), time.perf_counter()
        keys = (Draw(n % 2, n) if self._draws else n % 2 for n in range(first, first + _BATCH))
        default_collate([self._dataset[key] for key in keys])
        self.seconds.append(time.perf_counter() - started)
        return self.seconds[-1]

    def rate(self) -> float:
        return _BATCH * len(self.seconds) / sum(self.seconds)


def measure(most_turns: int) -> Iterator[Record]:
    torch.set_num_threads(1)
    for size in _SIZES:
        with tempfile.TemporaryDirectory() as root:
            for split in _REFERENCE:
                (folder := Path(root, split, "photos")).mkdir(parents=True)
                for number, photo in enumerate(load_sample_images().images):
                    Image.fromarray(photo).resize(size).save(folder / f"{number}.jpg", quality=92)
            splits = ImageFolder(root=root, batch_size=_BATCH, num_workers=0, image_size=224).read()
            for split, steps in _REFERENCE.items():
                reference = torchvision.datasets.ImageFolder(Path(root, split), transforms.Compose(steps))
                ours, theirs = _Loader(splits[split], split == "train"), _Loader(reference, False)
                ratio = take_turns(ours, theirs, most_turns)
                yield ratio | {"size": size, "split": split, "ours": ours.rate(), "theirs": theirs.rate()}
