"""Small image sets that fit in memory: scikit-learn's digits and Fashion-MNIST."""

import gzip
import logging
import math
import struct
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ddpx.errors import DDPXError

from .data import ImageSpec, Indexed, RecipeData, cache_folder
from .image_files import images_at, read_image

log = logging.getLogger(__name__)


def _sample(images: Tensor, labels: list[int], row: int, seed: int | None, flip: bool) -> tuple[Tensor, int]:
    return images[row].flip(2) if flip and seed and seed % 2 else images[row], labels[row]


def _dataset(images: np.ndarray, labels: np.ndarray, flip: bool = False) -> Dataset:
    pixels = torch.tensor(images, dtype=torch.uint8).unsqueeze(1)
    return Indexed(range(len(labels)), partial(_sample, pixels, labels.tolist(), flip=flip))


def _grey_file(paths: list[str], size: tuple[int, int], row: int, seed: int | None) -> tuple[Tensor, int]:
    image = read_image(paths[row]).convert("L").resize(size)
    return torch.from_numpy(np.array(image))[None], 0


class _GreyImages(RecipeData):
    def read_unlabelled(self, location: str) -> tuple[Dataset, list[dict[str, Any]]]:
        paths, size = images_at(location), (self.spec.width, self.spec.height)
        return Indexed(range(len(paths)), partial(_grey_file, paths, size)), [
            {"file": path} for path in paths
        ]


class Digits(_GreyImages):
    """1,797 digits of 8x8 pixels, of which every fifth is held out."""

    spec = ImageSpec(classes=10, height=8, width=8, mean=(0.29,), std=(0.35,))

    def __init__(self, *, batch_size: int, num_workers: int = 0) -> None:
        super().__init__(source="The digits set", batch_size=batch_size, num_workers=num_workers)

    def read(self) -> dict[str, Dataset]:
        from sklearn.datasets import load_digits  # Takes a second that Fashion-MNIST need not pay.

        digits = load_digits()
        images, labels = digits.images * 15, digits.target  # Pixels run from 0 to 16.
        held = np.arange(len(labels)) % 5 == 0
        return {"train": _dataset(images[~held], labels[~held]), "val": _dataset(images[held], labels[held])}


class FashionMNIST(_GreyImages):
    """The last twelfth of the training file (5,000 images) validates. The test file is for the end."""

    spec = ImageSpec(classes=10, height=28, width=28, mean=(0.286,), std=(0.353,))

    def __init__(self, *, root: str | None, batch_size: int, num_workers: int = 0) -> None:
        super().__init__(source=root or "Fashion-MNIST", batch_size=batch_size, num_workers=num_workers)
        self.root = root

    def read(self) -> dict[str, Dataset]:
        folder = self._folder()
        images, labels = self._pair(folder, "train")
        cut = len(labels) - max(1, len(labels) // 12)
        return {
            "train": _dataset(images[:cut], labels[:cut], flip=True),
            "val": _dataset(images[cut:], labels[cut:]),
            "test": _dataset(*self._pair(folder, "t10k")),
        }

    def test_dataloader(self) -> DataLoader:
        return self.evaluation_loader("test")

    def _folder(self) -> Path:
        root = Path(self.root) if self.root else cache_folder("fashion-mnist")
        if any(root.glob("*-idx?-ubyte*")):
            return root
        downloaded = root / "FashionMNIST" / "raw"
        if len({path.stem for path in downloaded.glob("*-idx?-ubyte*")}) < 4:
            _download(root)
        return downloaded

    def _pair(self, folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
        names = f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"
        images, labels = (read_idx(folder / name) for name in names)
        if labels.ndim != 1 or images.shape != (len(labels), 28, 28) or np.any(labels >= self.spec.classes):
            raise DDPXError(
                f"{folder / names[0]} and {names[1]} have shapes {images.shape} and {labels.shape}. "
                "Expected 28x28 images, and one label from 0 to 9 for each."
            )
        return images, labels


def _download(root: Path) -> None:
    from torchvision import datasets

    log.info("No Fashion-MNIST files in %s: downloading them.", root)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock"):
            datasets.FashionMNIST(root, download=True)
    except (OSError, RuntimeError) as error:
        raise DDPXError(
            f"Could not download Fashion-MNIST to {root} ({' '.join(str(error).split())}). "
            "Set data.root to a folder that holds its four IDX files."
        ) from error


def read_idx(path: Path) -> np.ndarray:
    """Read an IDX file of bytes from `path` or `path.gz`. Its content says whether it is gzipped."""
    found = next((file for file in (path, Path(f"{path}.gz")) if file.is_file()), None)
    if found is None:
        raise DDPXError(f"{path.parent} has neither {path.name} nor {path.name}.gz.")
    try:
        content = found.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if len(content) < 4 or content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an IDX file of bytes does")
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise ValueError(f"its header promises {math.prod(shape)} values, but it holds {len(values)}")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DDPXError(f"Cannot read {found}: {error}.") from error
    return values.reshape(shape)
