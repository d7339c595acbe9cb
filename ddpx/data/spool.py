"""Keep held-out items in a temporary file, so that they have a length and an order but take no memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

from ddpx.data.rows import Row
from ddpx.data.stream import Samples, block_of


class Spool(Dataset):
    def __init__(self, rows: Iterator[Row], samples: Samples) -> None:
        self._samples, self._ends, self.rows = samples, array("q", [0]), 0
        with tempfile.NamedTemporaryFile(prefix="ddpx-held-out-", delete=False) as file:
            self._path = file.name
            weakref.finalize(self, _remove, file.name, os.getpid())
            while block := block_of((row, None) for row in rows)[0]:
                self.rows += len(block)
                for item in samples.items(block):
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
