"""The base of the data modules that stream: what they read, and what they hold out."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import ddpx
from ddpx import storage
from ddpx.data.loader import StreamLoader
from ddpx.data.rows import Row
from ddpx.data.sources import MOST_NAMED, DataFile, dataset_shards, files_at
from ddpx.data.spool import Spool
from ddpx.data.stream import Samples, Stream
from ddpx.errors import DDPXError, listed

from .data import RecipeData, run_seed

log = logging.getLogger(__name__)
# A schedule's length is found by reading the data once, up to this size.
_MOST_BYTES_COUNTED = 2**28 - 1


def _identity(source: DataFile) -> str:
    return source.name if storage.is_url(source.name) else os.path.realpath(source.name)


def without_held_out(train: list[DataFile], val: list[DataFile], source: str) -> list[DataFile]:
    """`data.val` may name files that lie under `data.root`."""
    held_out = set(map(_identity, val))
    if overlap := [each.name for each in train if _identity(each) in held_out]:
        log.info("In data.val, and so not trained on: %s", listed(overlap, MOST_NAMED))
    if len(overlap) == len(train):
        raise DDPXError(f"All the files of {source} are in data.val, which leaves none to train on.")
    return [each for each in train if _identity(each) not in held_out]


class StreamData(RecipeData):
    samples: Samples
    count_terms: Callable[[Any], int] | None = None

    def __init__(
        self,
        *,
        root: str | None,
        batch_size: int,
        val: str | None = None,
        dataset: str | None = None,
        subset: str | None = None,
        val_fraction: float = 0.05,
        num_workers: int = 0,
    ) -> None:
        super().__init__(source=str(root or dataset), batch_size=batch_size, num_workers=num_workers)
        if root and dataset:
            raise DDPXError("Both data.root and data.dataset are set. Choose one.")
        self.root, self.val, self.dataset, self.subset = root, val, dataset, subset
        self.val_fraction = val_fraction

    def _sources(self) -> tuple[list[DataFile], list[DataFile]]:
        columns = self.samples.columns
        subset = self.subset if self.val == self.root else None
        val = files_at(self.val, by_split=False, columns=columns, subset=subset)["train"] if self.val else []
        if val and not self.will_train:
            return [], val
        if self.root:
            found = files_at(self.root, by_split=True, columns=columns, subset=self.subset)
        elif self.dataset:
            found = dataset_shards(self.dataset, self.subset)
        else:
            raise DDPXError(
                "Set data.root to a file, folder, pattern or URL, or data.dataset to a dataset's name."
            )
        return without_held_out(found["train"], val, self.source), val or found["val"]

    def first_rows(self) -> Iterator[Row]:
        """In the files' order, and from those for training if there are any."""
        sources = self._stream.sources or self._val_sources
        return (row for source in sources for row in source.read(self.samples.columns))

    def held_out_rows(self) -> Iterator[Row]:
        if not self._val_sources:
            return self._stream.hold_out(self.val_fraction)
        return (row for source in self._val_sources for row in source.read(self.samples.columns))

    def read(self) -> dict[str, Any]:
        sources, self._val_sources = self._sources()
        self._stream = Stream(sources, self.samples)
        val = Spool(self.held_out_rows(), self.samples)
        if not len(val):
            raise DDPXError(f"{self.val or self.source} has no rows to validate on.")
        log.info("Validating on %d rows%s.", val.rows, "" if self._val_sources else ", which are held out")
        return {"val": val} | ({"train": self._stream} if self.will_train else {})

    def train_dataloader(self) -> Any:
        assert self.trainer is not None
        return StreamLoader(
            stream=self._splits["train"],
            batch_size=self.batch_size,
            workers=self.num_workers,
            rank=self.trainer.global_rank,
            ranks=self.trainer.world_size,
            accumulated=self.trainer.accumulate_grad_batches,
            epoch=self.epoch,
            seed=run_seed(),
            trained=self._trained,
            count_terms=self.count_terms,
        )

    def _trained(self) -> float:
        """Lightning reads a batch ahead. ddpx allows for that, and Lightning's own strategies do not."""
        trainer: Any = self.trainer
        if isinstance(trainer.strategy, ddpx.DDPXStrategy):
            return math.inf
        return trainer.fit_loop.epoch_loop.batch_progress.current.ready

    def batches_an_epoch(self) -> int | None:
        return self.train_dataloader().count() if self._stream.size <= _MOST_BYTES_COUNTED else None
