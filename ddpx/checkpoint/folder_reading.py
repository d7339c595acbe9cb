"""Read a sharded checkpoint, as whole tensors or as the parts of any number of ranks.

Only the bytes that are needed are fetched, and once. Each stored part is a zip file with a checksum of its
own, which is checked as the part is read.
"""

import contextlib
import functools
import io
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpx import storage
from ddpx.checkpoint import folder_format, reading
from ddpx.checkpoint.folder_format import FOLDER_VERSION, METADATA, REST, SUMS, checksum, files_of, unpickle
from ddpx.checkpoint.reading import KEY, TornError
from ddpx.errors import DDPXError
from ddpx.nested import map_tensors
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.tensor import ShardedTensor
from ddpx.storage import Place, calls

# At a URL, so many parts are fetched at a time, if they are no more than so many bytes.
_MOST_PARTS, _MOST_BYTES = 16, 2**29


class Save:
    """One save of a checkpoint. If a live run replaces it, reading raises `ReplacedError`."""

    def __init__(self, folder: Place) -> None:
        self.folder, self._files = folder, files_of(folder)
        with reading.load_errors(folder):
            self.listed = self._read_list()

    def _read_list(self) -> bytes | None:
        try:
            return (self._files / SUMS).read_bytes()
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with reading.load_errors(self.folder):
            try:
                yield
            except (TornError, FileNotFoundError):
                self._require_unreplaced()
                raise
            if isinstance(self._files, Path):  # At a URL, each save has names of its own.
                self._require_unreplaced()

    def _require_unreplaced(self) -> None:
        if files_of(self.folder) != self._files or self._read_list() != self.listed:
            raise storage.ReplacedError

    def _damaged(self, fault: str) -> TornError:
        return TornError(f"The checkpoint {self.folder} is damaged: {fault}.")

    @functools.cached_property
    def _sums(self) -> dict[str, list[int]]:
        if self.listed is None:
            if not any(folder_format.is_part_of_one(each.name) for each in storage.children(self.folder)):
                raise DDPXError(f"{self.folder} is a folder, and no sharded checkpoint.")
            raise TornError(f"The checkpoint {self.folder} lacks its file {SUMS}.")
        try:
            return {Path(name).name: each for name, each in sorted(json.loads(self.listed).items())}
        except ValueError as error:
            raise self._damaged(f"{SUMS} is cut short") from error

    def check_sizes(self) -> None:
        with self._reading():
            sums, found = self._sums, storage.listing(self._files)
            for name, (size, _) in sums.items():
                if name not in found:
                    raise TornError(f"The checkpoint {self.folder} lacks its file {name}.")
                if found[name].st_size != size:
                    raise self._damaged(f"{name} has {found[name].st_size} bytes of {size}")

    def check_sum(self, name: str) -> None:
        with self._reading():
            if checksum(self._files / name) != self._sums.get(name):
                raise self._damaged(f"{name} has a bad checksum")

    def outline(self, weights_only: bool = True) -> dict[str, Any]:
        """The checkpoint, with its stored tensors on the meta device."""
        with self._reading():
            try:
                outline = reading.read(self._files / REST, weights_only)
            except reading.MissingError:
                self.check_sizes()
                raise
        if (version := outline.get(KEY, {}).get("folder_version", 0)) != FOLDER_VERSION:
            raise DDPXError(
                f"{self.folder} has folder format {version}, and this release reads {FOLDER_VERSION}. "
                "Upgrade ddpx."
            )
        return outline

    @functools.cached_property
    def _index(self) -> Any:
        self.check_sizes()
        self.check_sum(METADATA)
        with self._reading():
            try:
                return unpickle(self._files / METADATA)
            except pickle.UnpicklingError as error:
                message = f"The index of the checkpoint {self.folder} is not plain data: {error}."
                raise DDPXError(message) from error

    def _part(self, stored: Any) -> Tensor:
        name = Path(stored.relative_path).name
        file, end = self._files / name, stored.offset + stored.length
        part = io.BytesIO(storage.read_range(file, stored.offset, end))
        try:
            reading.check_sums(part)
            part.seek(0)
            return torch.load(part, "cpu", weights_only=True)
        except Exception as error:
            self.check_sum(name)  # Only that shows whether the fault is the file's.
            raise DDPXError(f"Cannot load the checkpoint {self.folder}: {name}: {error}.") from error

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Read into these tensors, each of which is given under its key in the checkpoint."""
        from torch.distributed.checkpoint import DefaultLoadPlanner

        (planner := DefaultLoadPlanner(False, False)).set_up_planner(tensors, self._index)
        items = planner.create_local_plan().items
        stored = [self._index.storage_data[item.storage_index] for item in items]
        fitting = _MOST_BYTES // max([1, *(each.length for each in stored)])
        at_a_time = min(max(fitting, 1), _MOST_PARTS) if isinstance(self._files, storage.Remote) else 1
        parts = calls.several([functools.partial(self._part, each) for each in stored], at_a_time)
        with self._reading():
            for item, values in zip(items, parts, strict=True):
                for dimension, length in enumerate(item.lengths):
                    values = values.narrow(dimension, item.storage_offsets[dimension], length)
                planner.resolve_tensor(item).detach().copy_(values)

    def read(self, weights_only: bool = True, spec: ShardSpec | None = None) -> dict[str, Any]:
        """With `spec`, the model and the optimizers' state come as this rank's parts."""
        outline, tensors = self.outline(weights_only), {}
        keys = iter(outline[KEY].pop("stored"))

        def make(like: Tensor) -> Tensor:
            if not like.is_meta:
                return like
            is_whole = (key := next(keys)).startswith("other.") or not like.dim() or not like.numel()
            if spec is None or is_whole:
                tensors[key] = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
            else:
                shard = torch.zeros(spec.chunking(like.shape).shard_shape, dtype=like.dtype, device="cpu")
                tensors[key] = ShardedTensor.of(shard, like.shape, spec)
            return tensors[key]

        checkpoint = map_tensors(outline, make)
        self.fill(tensors)
        return checkpoint


def read(folder: Place, weights_only: bool = True) -> dict[str, Any]:
    return storage.again_if_replaced(lambda: Save(folder).read(weights_only))
