"""Find the checkpoint to go on from."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ddpx import storage
from ddpx.checkpoint import folder_reading, reading
from ddpx.checkpoint.reading import Path, TornError, is_folder
from ddpx.errors import DDPXError, os_errors_as
from ddpx.log import log


def outline_of(checkpoint: storage.Place) -> dict[str, Any]:
    """A checkpoint, single or sharded, without reading its tensors' values."""
    if is_folder(checkpoint):
        return storage.again_if_replaced(lambda: folder_reading.Save(checkpoint).outline())
    return reading.read_outline(checkpoint)


def load(checkpoint: storage.Place, weights_only: bool = True) -> dict[str, Any]:
    """A whole checkpoint, single or sharded."""
    return (folder_reading if is_folder(checkpoint) else reading).read(checkpoint, weights_only)


def candidates(folder: Path) -> list[storage.Place]:
    """The folder's checkpoints, furthest on first. No tensor is read, so one may yet prove to be torn."""
    found = []
    with os_errors_as(f"Cannot list the checkpoints in {folder}"):
        for path in (each for each in storage.children(storage.at(folder)) if each.name.endswith(".ckpt")):
            with passing_over_if_torn():
                outline = outline_of(path)
                if "optimizer_states" in outline and "global_step" in outline:
                    found.append(((outline["global_step"], path.stat().st_mtime, path.name), path))
                elif "state_dict" not in outline or path.name == "last.ckpt":
                    raise DDPXError(f"{path} has no optimizer state, so training cannot go on from it.")
    return [path for _, path in sorted(found, key=lambda each: each[0], reverse=True)]


def newest_whole(folder: Path) -> str | None:
    """The first candidate that loads, for a script to pass as `ckpt_path`."""
    for path in candidates(folder):
        with passing_over_if_torn():
            load(path)
            return str(path)
    return None


@contextlib.contextmanager
def passing_over_if_torn(warns: bool = True) -> Iterator[None]:
    try:
        yield
    except TornError as error:
        if warns:
            log.warning(f"Passing over a checkpoint: {error}")
