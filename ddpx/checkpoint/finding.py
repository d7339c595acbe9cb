"""Find the checkpoint to go on from."""

import contextlib
import os
import pathlib
import posixpath
from collections.abc import Iterator

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ddpx.checkpoint import folder_reading
from ddpx.checkpoint.reading import Path, TornError, read_outline, verify
from ddpx.errors import DDPXError
from ddpx.log import log


def newest_whole(folder: Path) -> str | None:
    """The checkpoint in `folder` that is furthest into training. Only a torn file is passed over."""
    filesystem, root = fsspec.core.url_to_fs(os.fspath(folder))
    try:
        names = sorted(name for name in filesystem.ls(root, detail=False) if name.endswith(".ckpt"))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DDPXError(f"Cannot list the checkpoints in {folder}: {error}.") from error
    found = []
    for name in names:
        path = name if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol(name)
        with _passing_over_if_torn():
            outline = (
                folder_reading.read_outline(pathlib.Path(path)) if os.path.isdir(path) else read_outline(path)
            )
            if "optimizer_states" in outline and "global_step" in outline:
                found.append((outline["global_step"], filesystem.modified(name), path))
            elif "state_dict" not in outline or posixpath.basename(name) == "last.ckpt":
                raise DDPXError(f"{path} has no optimizer state, so training cannot go on from it.")
    for *_, path in sorted(found, reverse=True):
        with _passing_over_if_torn():
            folder_reading.verify(pathlib.Path(path)) if os.path.isdir(path) else verify(path)
            return path
    return None


@contextlib.contextmanager
def _passing_over_if_torn() -> Iterator[None]:
    try:
        yield
    except TornError as error:
        log.warning(f"Passing over a checkpoint: {error}")
