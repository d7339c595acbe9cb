"""Read a sharded checkpoint, as whole tensors or as the parts of any number of ranks."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpx.checkpoint import reading
from ddpx.checkpoint.folder_format import FOLDER_VERSION, METADATA, REST, SUMS, checksum, unpickle
from ddpx.checkpoint.reading import KEY, TornError
from ddpx.collectives.sharded import Sharded
from ddpx.collectives.shards import Shards
from ddpx.errors import DDPXError
from ddpx.nested import map_tensors


def verify(folder: Path, share: slice = slice(None)) -> None:
    """Check this share of its files."""
    try:
        if not (folder / SUMS).exists() and not (folder / REST).exists() and not any(folder.glob("*.distcp")):
            raise DDPXError(f"{folder} is a folder, and no sharded checkpoint.")
        for name, expected in sorted(json.loads((folder / SUMS).read_bytes()).items())[share]:
            if (found := checksum(folder / Path(name).name)) != expected:
                fault = (
                    "has a bad checksum"
                    if found[0] == expected[0]
                    else f"has {found[0]} bytes of {expected[0]}"
                )
                raise TornError(f"The checkpoint {folder} is damaged: {name} {fault}.")
    except FileNotFoundError as error:
        raise TornError(f"The checkpoint {folder} lacks its file {Path(error.filename).name}.") from error
    except OSError as error:
        raise DDPXError(f"Cannot load the checkpoint {folder}: {error}.") from error
    except ValueError as error:
        raise TornError(f"The checkpoint {folder} is damaged: {SUMS} is cut short.") from error


def read_outline(folder: Path, weights_only: bool = True) -> dict[str, Any]:
    """With the stored tensors on the meta device."""
    if not (folder / REST).exists():
        verify(folder)
    outline = reading.read(folder / REST, weights_only)
    if (version := outline.get(KEY, {}).get("folder_version", 0)) != FOLDER_VERSION:
        raise DDPXError(
            f"{folder} has folder format {version}, and this release reads {FOLDER_VERSION}. Upgrade ddpx."
        )
    return outline


def read(folder: Path, weights_only: bool = True, shards: Shards | None = None) -> dict[str, Any]:
    """`verify` it first. With `shards`, the model and the optimizers' state come as this rank's parts."""
    from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader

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
    try:
        metadata = unpickle(folder / METADATA)
    except pickle.UnpicklingError as error:
        raise DDPXError(f"The index of the checkpoint {folder} is not plain data: {error}.") from error
    reader, planner = FileSystemReader(folder), DefaultLoadPlanner(False, False)
    reader.set_up_storage_reader(metadata, False)
    planner.set_up_planner(tensors, metadata)
    reader.read_data(planner.create_local_plan(), planner).wait()
    return checkpoint
