"""The base of the shipped data modules: loaders whose order and augmentation survive a resume."""

import os
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from ddpx import storage
from ddpx.errors import DDPXError

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """What a model and a task need to know about a set of images. `mean` and `std` are on a scale of 1."""

    classes: int
    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Of the classes, if they have any.
    names: tuple[str, ...] = ()

    @property
    def channels(self) -> int:
        return len(self.mean)


class Draw(NamedTuple):
    """The key of a training sample: which one, and the seed of its augmentation."""

    row: int
    seed: int


@dataclass(eq=False)
class Indexed(Dataset):
    """Makes each sample from its row and the seed of its augmentation, which is None in evaluation."""

    rows: range
    sample: Callable[[int, int | None], Any]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Draw | int) -> Any:
        index, seed = key if isinstance(key, Draw) else (key, None)
        return self.sample(self.rows[index], seed)


class DrawSampler(DistributedSampler):
    """Deals each epoch's draws to the replicas. They depend on the seed and the epoch alone."""

    def __iter__(self) -> "_Draws":
        return _Draws(self)

    def deal(self, epoch: int) -> np.ndarray:
        """This replica's (row, seed) pairs."""
        random = np.random.default_rng([self.seed, epoch])
        size = len(self.dataset)  # type: ignore[arg-type]
        draws = np.stack([random.permutation(size), random.integers(2**63, size=size)], axis=1)
        return draws[self.rank : self.total_size : self.num_replicas]


class _Draws(Iterator[Draw]):
    def __init__(self, sampler: DrawSampler) -> None:
        self._sampler = sampler
        self._epoch, self._position = sampler.epoch, 0
        self._draws = sampler.deal(self._epoch)

    def __next__(self) -> Draw:
        if self._position >= len(self._draws):
            raise StopIteration
        self._position += 1
        return Draw(*self._draws[self._position - 1].tolist())

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "dealt": self._position * self._sampler.num_replicas}

    def load_state_dict(self, state: dict[str, int]) -> None:
        # A checkpoint from an epoch's end holds the iterator of the epoch before the one that resumes.
        if state["epoch"] == self._epoch:
            self._position = state["dealt"] // self._sampler.num_replicas


def run_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def cache_folder(name: str) -> Path:
    folder = storage.cache_folder() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def printable(text: str) -> str:
    """With control characters spelt out, so that data cannot steer a terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)


class RecipeData(LightningDataModule):
    """Subclasses read their splits in `read`. The training split is indexed by `Draw`, the others by row."""

    # What the model must fit: an `ImageSpec`, or for text the number of positions.
    spec: Any

    def __init__(self, *, source: str, batch_size: int, num_workers: int) -> None:
        super().__init__()
        self.source, self.batch_size, self.num_workers = source, batch_size, num_workers
        self._splits: dict[str, Any] = {}
        # If not, `read` may leave the training split out.
        self.will_train = True

    def read(self) -> dict[str, Any]:
        raise NotImplementedError

    def read_unlabelled(self, location: str) -> tuple[Dataset, list[dict[str, Any]]]:
        """The samples at `location`, and for each the columns that say which it is."""
        raise DDPXError(
            f"{type(self).__name__} has no classes to predict. For each row's loss, use "
            "`python -m ddpx.evaluate data.val=PATH predictions=FILE`."
        )

    def unlabelled_loader(self, location: str) -> tuple[DataLoader, list[dict[str, Any]]]:
        """What `ddpx.predict` asks of a data module."""
        samples, origins = self.read_unlabelled(location)
        return DataLoader(samples, **self._options()), origins

    def example_batch(self) -> Any:
        """A training batch of the right shapes and types, made with no data. The default is of images."""
        spec, size = self.spec, self.batch_size
        images = torch.zeros(size, spec.channels, spec.height, spec.width, dtype=torch.uint8)
        return images, torch.zeros(size, dtype=torch.int64)

    def describe(self, sample: Any) -> str:
        parts = (torch.as_tensor(each) for each in tree_leaves(sample))
        return ", ".join(
            str(each.tolist()) if each.numel() == 1 else f"{each.dtype}{list(each.shape)}" for each in parts
        )

    def previews(self) -> Iterator[str]:
        """Samples as the model gets them, for `debug=data`. Call `load` first."""
        samples = self._splits["val"]
        return (self.describe(samples[index]) for index in range(len(samples)))

    def batches_an_epoch(self) -> int | None:
        """For each replica. None if that cannot be told in advance."""
        return len(self.train_dataloader())

    def load(self, replicas: int, will_train: bool = True) -> None:
        """Read the data, once, and refuse what cannot feed this many replicas."""
        if not self._splits or (will_train and "train" not in self._splits):
            self.will_train = will_train
            self._splits = self.read()
        if not will_train or not isinstance(self._splits["train"], Sized):
            return
        samples, needed = len(self._splits["train"]), self.batch_size * replicas
        if samples < needed:
            raise DDPXError(
                f"{self.source} has {samples} training samples, fewer than one global batch of {needed} "
                f"(data.batch_size={self.batch_size} on {replicas} replicas). Lower data.batch_size."
            )

    def setup(self, stage: str) -> None:
        self.load(self.trainer.world_size if self.trainer else 1, will_train=stage == "fit")

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        sampler = DrawSampler(
            self._splits["train"],
            num_replicas=self.trainer.world_size,
            rank=self.trainer.global_rank,
            seed=run_seed(),
            drop_last=True,
        )
        sampler.set_epoch(self.epoch())
        return StatefulDataLoader(self._splits["train"], sampler=sampler, drop_last=True, **self._options())

    def epoch(self) -> int:
        """The epoch to start. `current_epoch` is one behind after a checkpoint from an epoch's end."""
        trainer: Any = self.trainer
        return 0 if trainer.overfit_batches else trainer.fit_loop.epoch_progress.current.processed

    def val_dataloader(self) -> DataLoader:
        return self.evaluation_loader("val")

    def evaluation_loader(self, split: str) -> DataLoader:
        return DataLoader(self._splits[split], **self._options())

    def _options(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "num_workers": self.num_workers,
            "persistent_workers": self.num_workers > 0,
            # Otherwise each new iterator draws from the global generator, which dropout uses too.
            "generator": torch.Generator(),
        }
