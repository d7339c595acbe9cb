"""The base of the data modules that stream: what they read, and what they hold out."""

import logging
import math
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import Dataset

import ddpx
from ddpx.errors import DDPXError

from .data import RecipeData
from .rows import Row
from .sources import Source, dataset_shards, files_at
from .stream import Samples, Stream, block_of
from .stream_loader import StreamLoader

log = logging.getLogger(__name__)
# A schedule's length is found by reading the data once, up to this size.
_MOST_BYTES_COUNTED = 2**28 - 1


class Spool(Dataset):
    """Items in a temporary file. With a length and an order, evaluation counts each once on any replicas."""

    def __init__(
        self, rows: Iterator[Row], items: Callable[[list[Row]], Iterable[Any]], samples: Samples
    ) -> None:
        self._samples, self._ends, self.rows = samples, array("q", [0]), 0
        with tempfile.NamedTemporaryFile(prefix="ddpx-held-out-", delete=False) as file:
            self._path = file.name
            weakref.finalize(self, _remove, file.name, os.getpid())
            while block := block_of((row, None) for row in rows)[0]:
                self.rows += len(block)
                for item in items(block):
                    pickle.dump(item, file)
                    self._ends.append(file.tell())

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        with open(self._path, "rb") as file:
            file.seek(self._ends[range(len(self))[index]])
            return self._samples.sample(pickle.load(file), None)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # And not a loader's worker.
        os.unlink(path)


class StreamData(RecipeData):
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
        if subset and not dataset:
            raise DDPXError("data.subset is set, but data.dataset is not.")
        self.root, self.val, self.dataset, self.subset, self.val_fraction = (
            root,
            val,
            dataset,
            subset,
            val_fraction,
        )

    @property
    def samples(self) -> Samples:
        raise NotImplementedError

    def _sources(self) -> tuple[list[Source], list[Source]]:
        val = files_at(self.val, by_split=False)["train"] if self.val else []
        if val and not self.will_train:
            return [], val
        if not (self.root or self.dataset):
            raise DDPXError(
                "Set data.root to a file, folder, pattern or URL, or data.dataset to a dataset's name."
            )
        found = (
            files_at(self.root, by_split=True)
            if self.root
            else dataset_shards(str(self.dataset), self.subset)
        )
        if overlap := {each.name for each in val} & {each.name for each in found["train"]}:
            log.info("%s is in data.val, so it is not trained on.", min(overlap))
        return [each for each in found["train"] if each.name not in overlap], val or found["val"]

    def held_out_rows(self) -> Iterator[Row]:
        if not self._val_sources:
            return self._stream.hold_out(self.val_fraction)
        return (row for source in self._val_sources for row in source.read(self.samples.columns))

    def read(self) -> dict[str, Any]:
        sources, self._val_sources = self._sources()
        self._stream = Stream(sources, self.samples)
        val = Spool(self.held_out_rows(), self.samples.items, self.samples)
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
