"""Write a checkpoint whole, or not at all."""

import contextlib
import os
import posixpath
import shutil
from collections.abc import Callable
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from ddpx.checkpoint.folder_format import REST
from ddpx.checkpoint.reading import FORMAT_VERSION, KEY, Path
from ddpx.errors import DDPXError
from ddpx.nested import TiedCopies, map_tensors


def snapshot(
    checkpoint: dict[str, Any], own: dict[str, Any], read: Callable[..., list[torch.Tensor]]
) -> dict[str, Any]:
    """A copy on the host with ddpx's `own` section, in which tied weights are still one tensor."""
    tied = TiedCopies()

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        return tied.share(tensor, tensor.detach().clone() if tensor.is_cpu else read([tensor])[0])

    section = checkpoint.get(KEY, {}) | {"format_version": FORMAT_VERSION} | own
    return map_tensors(checkpoint | {KEY: section}, copy)


def remove(path: Path) -> None:
    """A folder loses its name first, so that no half of it is ever found."""
    if os.path.isdir(path) and not os.path.islink(path):
        folder, name = os.path.split(os.path.abspath(path))
        shutil.rmtree(doomed := os.path.join(folder, f".{name}.removed"), ignore_errors=True)
        os.rename(path, doomed)
        shutil.rmtree(doomed)
    elif os.path.lexists(path):
        os.unlink(path)


def replace(new: Path, target: Path) -> None:
    """Only a file can take a file's place in one step. Otherwise the old one waits under another name."""
    is_folder = os.path.isdir(target) and not os.path.islink(target)
    if is_folder and os.listdir(target) and not os.path.exists(os.path.join(target, REST)):
        raise OSError("a folder of that name holds something else")
    stem, suffix = os.path.splitext(target)
    previous = f"{stem}.replaced{suffix}"
    if is_folder or (os.path.isdir(new) and os.path.lexists(target)):
        remove(previous)
        os.rename(target, previous)
    os.replace(new, target)
    remove(previous)


def write(checkpoint: dict[str, Any], path: Path, storage_options: dict[str, Any] | None = None) -> None:
    filesystem, target = fsspec.core.url_to_fs(os.fspath(path), **(storage_options or {}))
    folder, name = posixpath.split(target)
    partial = posixpath.join(folder, f".{name}.partial")
    is_local = isinstance(filesystem, LocalFileSystem)
    try:
        filesystem.makedirs(folder, exist_ok=True)
        with filesystem.open(partial, "wb") as file:
            torch.save(checkpoint, file)
            if is_local:
                file.flush()
                os.fsync(file.fileno())
        (replace if is_local else filesystem.mv)(partial, target)
    except Exception as error:
        with contextlib.suppress(Exception):
            filesystem.rm(partial)
        # torch reports a failed write as its own error, raised while closing.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise DDPXError(
            f"Could not write the checkpoint {path}: {cause}. Any earlier one is unchanged."
        ) from error
