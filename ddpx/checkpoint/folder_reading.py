"""Read a sharded checkpoint, as whole tensors or as the parts of any number of ranks."""

import contextlib
import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpx import storage
from ddpx.checkpoint import folder_format, reading
from ddpx.checkpoint.folder_format import FOLDER_VERSION, METADATA, REST, SUMS, checksum, files_of, unpickle
from ddpx.checkpoint.reading import KEY, TornError
from ddpx.collectives.sharded import Sharded
from ddpx.collectives.shards import Shards
from ddpx.errors import DDPXError
from ddpx.nested import map_tensors
from ddpx.storage import Place


def verify(folder: Place, share: slice = slice(None)) -> None:
    """Check this share of its files."""
    files, name = files_of(folder), SUMS
    try:
        if not any(folder_format.is_part_of_one(each.name) for each in storage.children(folder)):
            raise DDPXError(f"{folder} is a folder, and no sharded checkpoint.")
        for name, expected in sorted(json.loads((files / SUMS).read_bytes()).items())[share]:
            if (found := checksum(files / Path(name).name)) != expected:
                fault = (
                    "has a bad checksum"
                    if found[0] == expected[0]
                    else f"has {found[0]} bytes of {expected[0]}"
                )
                raise TornError(f"The checkpoint {folder} is damaged: {name} {fault}.")
    except FileNotFoundError as error:
        raise TornError(f"The checkpoint {folder} lacks its file {name}.") from error
    except OSError as error:
        raise DDPXError(f"Cannot load the checkpoint {folder}: {error}.") from error
    except ValueError as error:
        raise TornError(f"The checkpoint {folder} is damaged: {SUMS} is cut short.") from error


def read_outline(folder: Place, weights_only: bool = True) -> dict[str, Any]:
    """With the stored tensors on the meta device."""
    try:
        outline = reading.read(files_of(folder) / REST, weights_only)
    except reading.MissingError:
        verify(folder)
        raise
    if (version := outline.get(KEY, {}).get("folder_version", 0)) != FOLDER_VERSION:
        raise DDPXError(
            f"{folder} has folder format {version}, and this release reads {FOLDER_VERSION}. Upgrade ddpx."
        )
    return outline


def read(folder: Place, weights_only: bool = True, shards: Shards | None = None) -> dict[str, Any]:
    """`verify` it first. With `shards`, the model and the optimizers' state come as this rank's parts."""
    outline, tensors = read_outline(folder, weights_only), {}
    keys = iter(outline[KEY].pop("stored"))

    def make(like: Tensor) -> Tensor:
        if not like.is_meta:
            return like
        is_whole = (key := next(keys)).startswith("other.") or not like.dim() or not like.numel()
        shape = like.shape if shards is None or is_whole else shards.cut(like.shape).part
        made = torch.zeros(shape, dtype=like.dtype, device="cpu")
        tensors[key] = made if shards is None or is_whole else Sharded.of(made, like.shape, shards)
        return tensors[key]

    checkpoint = map_tensors(outline, make)
    filler(folder)(tensors)
    return checkpoint


class _Files:
    """In the place of torch's file system, which knows only a disk."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder

    def concat_path(self, _: Any, name: str) -> Place:
        return self._folder / Path(name).name

    def create_stream(self, file: Place, mode: str) -> contextlib.AbstractContextManager[Any]:
        return file.open("rb")


def filler(folder: Place) -> Callable[[dict[str, Tensor]], None]:
    """What fills tensors, given by their stored keys."""
    from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader

    files, reader = files_of(folder), FileSystemReader(".")
    reader.fs = _Files(files)  # type: ignore[assignment]
    try:
        metadata = unpickle(files / METADATA)
    except pickle.UnpicklingError as error:
        raise DDPXError(f"The index of the checkpoint {folder} is not plain data: {error}.") from error
    except OSError as error:
        raise DDPXError(f"Cannot load the checkpoint {folder}: {error}.") from error
    reader.set_up_storage_reader(metadata, False)

    def fill(tensors: dict[str, Tensor]) -> None:
        (planner := DefaultLoadPlanner(False, False)).set_up_planner(tensors, metadata)
        try:
            reader.read_data(planner.create_local_plan(), planner).wait()
        except OSError as error:
            raise DDPXError(f"Cannot load the checkpoint {folder}: {error}.") from error

    return fill
