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
    """Of either kind, with tensors that hold nothing."""
    return (folder_reading if is_folder(checkpoint) else reading).read_outline(checkpoint)


def newest_whole(folder: Path) -> str | None:
    """The checkpoint in `folder` that is furthest into training. Only a torn file is passed over."""
    found = []
    try:
        for path in (each for each in storage.children(storage.at(folder)) if each.name.endswith(".ckpt")):
            with _passing_over_if_torn():
                outline = outline_of(path)
                if "optimizer_states" in outline and "global_step" in outline:
                    found.append((outline["global_step"], path.stat().st_mtime, str(path)))
                elif "state_dict" not in outline or path.name == "last.ckpt":
                    raise DDPXError(f"{path} has no optimizer state, so training cannot go on from it.")
    except OSError as error:
        raise DDPXError(f"Cannot list the checkpoints in {folder}: {error}.") from error
    for *_, name in sorted(found, reverse=True):
        with _passing_over_if_torn():
            (folder_reading if is_folder(name) else reading).verify(storage.at(name))
            return name
    return None


@contextlib.contextmanager
def _passing_over_if_torn() -> Iterator[None]:
    try:
        yield
    except TornError as error:
        log.warning(f"Passing over a checkpoint: {error}")
