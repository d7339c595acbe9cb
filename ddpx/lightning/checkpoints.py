"""Checkpoint files: written whole or not at all, and found again."""

import concurrent.futures
import contextlib
import copy
import logging
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins.io import CheckpointIO

from ddpx.errors import DDPXError
from ddpx.lightning.checkpoint_reading import Path, TornError, read, read_outline, verify

log = logging.getLogger("ddpx")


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
            outline = read_outline(path)
            if "optimizer_states" in outline and "global_step" in outline:
                found.append((outline["global_step"], filesystem.modified(name), path))
            elif "state_dict" not in outline or posixpath.basename(name) == "last.ckpt":
                raise DDPXError(f"{path} has no optimizer state, so training cannot go on from it.")
    for *_, path in sorted(found, reverse=True):
        with _passing_over_if_torn():
            verify(path)
            return path
    return None


@contextlib.contextmanager
def _passing_over_if_torn() -> Iterator[None]:
    try:
        yield
    except TornError as error:
        log.warning(f"Passing over a checkpoint: {error}")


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
