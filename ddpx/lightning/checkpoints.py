"""Checkpoint files: written whole or not at all, and read with their faults named."""

import concurrent.futures
import contextlib
import copy
import io
import logging
import os
import pickle
import posixpath
import zipfile
from collections.abc import Callable
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins.io import CheckpointIO

from ddpx.errors import DDPXError

log = logging.getLogger("ddpx")
KEY = "ddpx"
FORMAT_VERSION = 1
Path = str | os.PathLike[str]


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of nested containers, with what else they carry, such as a state dict's `_metadata`."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_tensors(item, function)
        return result
    if isinstance(value, list | tuple):
        items = [map_tensors(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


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
        (os.replace if is_local else filesystem.mv)(partial, target)
    except Exception as error:
        with contextlib.suppress(Exception):
            filesystem.rm(partial)
        # torch reports a failed write as its own error, raised while closing.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise DDPXError(
            f"Could not write the checkpoint {path}: {cause}. Any earlier one is unchanged."
        ) from error


def read(path: Path, weights_only: bool = True) -> dict[str, Any]:
    try:
        with fsspec.open(os.fspath(path), "rb", expand=False) as file:
            content = io.BytesIO(file.read())
    except OSError as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else str(error)
        raise DDPXError(f"Cannot load the checkpoint {path}: {cause}.") from error
    try:
        if damaged := zipfile.ZipFile(content).testzip():
            raise zipfile.BadZipFile(f"bad checksum in {damaged}")
        content.seek(0)
        checkpoint = torch.load(content, map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        raise DDPXError(
            f"The checkpoint {path} holds objects that weights_only=True does not load. "
            "If you trust the file, pass weights_only=False."
        ) from error
    except (zipfile.BadZipFile, RuntimeError, EOFError) as error:
        raise DDPXError(
            f"The checkpoint {path} is truncated, damaged or no checkpoint at all ({error})."
        ) from error
    if not isinstance(checkpoint, dict):
        raise DDPXError(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint.")
    if (version := checkpoint.get(KEY, {}).get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise NewerFormatError(
            f"The checkpoint {path} has ddpx format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade ddpx."
        )
    return checkpoint


class NewerFormatError(DDPXError):
    """The file is whole, so it must not be passed over for an older one."""


def newest_whole(folder: Path) -> str | None:
    """The checkpoint in `folder` that is furthest into training, of those that load."""
    filesystem, root = fsspec.core.url_to_fs(os.fspath(folder))
    names = filesystem.ls(root, detail=False) if filesystem.isdir(root) else []
    found = []
    for name in (name for name in names if name.endswith(".ckpt")):
        path = name if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol(name)
        try:
            checkpoint = read(path)
        except NewerFormatError:
            raise
        except DDPXError as error:
            log.warning(f"Passing over a checkpoint: {error}")
            continue
        if "optimizer_states" in checkpoint:
            found.append((checkpoint["global_step"], filesystem.modified(name), path))
    return max(found)[-1] if found else None


class AtomicCheckpointIO(CheckpointIO):
    """With `in_background`, one write runs at a time, and its failure is raised by the next call."""

    def __init__(self, in_background: bool = False) -> None:
        self._in_background = in_background
        self._worker: concurrent.futures.ThreadPoolExecutor | None = None
        self._last: concurrent.futures.Future[None] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        self.wait()
        self._submit(lambda: write(checkpoint, path, storage_options))

    def remove_checkpoint(self, path: Path) -> None:
        def remove() -> None:
            filesystem, target = fsspec.core.url_to_fs(os.fspath(path))
            if filesystem.exists(target):
                filesystem.rm_file(target)

        self._submit(remove)

    def load_checkpoint(
        self, path: Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self.wait()
        return read(path, weights_only is not False)

    def raise_if_failed(self) -> None:
        if self._last is not None and self._last.done():
            self.wait()

    def wait(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def teardown(self) -> None:
        # A save after training has no later call to report its failure, so it is made at once.
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.shutdown()
        self.wait()

    def start(self) -> None:
        if self._in_background and self._worker is None:
            self._worker = concurrent.futures.ThreadPoolExecutor(1, "ddpx-checkpoint")

    def _submit(self, task: Callable[[], None]) -> None:
        if self._worker is None:
            return task()
        earlier = self._last

        def unless_earlier_failed() -> None:
            # An old checkpoint goes only once the new one is whole.
            if earlier is not None:
                earlier.result()
            task()

        self._last = self._worker.submit(unless_earlier_failed)
        return None
