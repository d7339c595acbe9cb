"""Find the checkpoint to go on from."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ddpx import storage
from ddpx.checkpoint import folder_reading, reading
from ddpx.checkpoint.reading import Path, TornError, is_folder
from ddpx.errors import DDPXError
from ddpx.log import log


def outline_of(checkpoint: storage.Place) -> dict[str, Any]:
    """A checkpoint, single or sharded, without reading its tensors' values."""
    return (folder_reading if is_folder(checkpoint) else reading).read_outline(checkpoint)


def candidates(folder: Path) -> list[storage.Place]:
    """Its checkpoints, furthest into training first. No tensor is read, so one may yet prove to be torn."""
    found = []
    try:
        for path in (each for each in storage.children(storage.at(folder)) if each.name.endswith(".ckpt")):
            with passing_over_if_torn():
                outline = outline_of(path)
                if "optimizer_states" in outline and "global_step" in outline:
                    found.append(((outline["global_step"], path.stat().st_mtime, path.name), path))
                elif "state_dict" not in outline or path.name == "last.ckpt":
                    raise DDPXError(f"{path} has no optimizer state, so training cannot go on from it.")
    except OSError as error:
        raise DDPXError(f"Cannot list the checkpoints in {folder}: {error}.") from error
    return [path for _, path in sorted(found, key=lambda each: each[0], reverse=True)]


def newest_whole(folder: Path) -> str | None:
    """The first candidate whose every byte is sound, for a caller that does not load it."""
    for path in candidates(folder):
        with passing_over_if_torn():
            (folder_reading if is_folder(path) else reading).verify(path)
            return str(path)
    return None


@contextlib.contextmanager
def passing_over_if_torn(warns: bool = True) -> Iterator[None]:
    try:
        yield
    except TornError as error:
        if warns:
            log.warning(f"Passing over a checkpoint: {error}")
