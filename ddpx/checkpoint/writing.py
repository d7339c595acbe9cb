"""Write a checkpoint whole, or not at all."""

import contextlib
import os
import pathlib
import shutil
from collections.abc import Callable
from typing import Any

import torch

from ddpx import storage
from ddpx.checkpoint.folder_format import LATEST, REST, is_part_of_one
from ddpx.checkpoint.reading import KEY, LEFT_OUT, RECORDS, Path
from ddpx.errors import DDPXError
from ddpx.nested import TiedCopies, map_tensors
from ddpx.storage import secrets


def snapshot(
    checkpoint: dict[str, Any], own: dict[str, Any], read: Callable[..., list[torch.Tensor]]
) -> dict[str, Any]:
    """A copy on the host with ddpx's `own` section, in which tied weights are still one tensor."""
    tied = TiedCopies()

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        return tied.share(tensor, tensor.detach().clone() if tensor.is_cpu else read([tensor])[0])

    return map_tensors(versioned(checkpoint | {KEY: checkpoint.get(KEY, {}) | own}), copy)


def versioned(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """With the oldest format that can hold it, so that earlier releases read what they can."""
    if KEY not in checkpoint:
        return checkpoint
    return checkpoint | {KEY: checkpoint[KEY] | {"format_version": 2 if LEFT_OUT in checkpoint[KEY] else 1}}


def without_secrets(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`save_hyperparameters` records a module's arguments, and `ModelCheckpoint` its files' URLs."""
    if not secrets.known():
        return checkpoint
    changed = {key: secrets.removed(checkpoint[key]) for key in RECORDS if key in checkpoint}
    if "callbacks" in checkpoint:  # Their state must come back as it was, which `secrets.restored` sees to.
        changed["callbacks"] = secrets.unnumbered(secrets.hidden(checkpoint["callbacks"]))
    return checkpoint | changed


def remove(path: storage.Place) -> None:
    """Remove a checkpoint. A sharded one is first made unfindable, so that no run resumes from half."""
    if isinstance(path, storage.Remote):
        if path.is_dir():
            (path / LATEST).unlink(missing_ok=True)
        storage.remove_tree(path)
    elif os.path.isdir(path) and not os.path.islink(path):
        folder, name = os.path.split(os.path.abspath(path))
        shutil.rmtree(doomed := os.path.join(folder, f".{name}.removed"), ignore_errors=True)
        os.rename(path, doomed)
        shutil.rmtree(doomed)
    elif os.path.lexists(path):
        os.unlink(path)


def replace(new: pathlib.Path, target: pathlib.Path) -> None:
    """Only a file can take a file's place in one step. Otherwise the old one waits under another name."""
    is_folder = os.path.isdir(target) and not os.path.islink(target)
    if is_folder and os.listdir(target) and not any((target / name).exists() for name in (REST, LATEST)):
        raise OSError("a folder of that name holds something else")
    previous = target.with_name(f"{target.stem}.replaced{target.suffix}")
    if is_folder or (os.path.isdir(new) and os.path.lexists(target)):
        remove(previous)
        os.rename(target, previous)
    os.replace(new, target)
    remove(previous)


def earlier_parts(target: storage.Remote) -> list[storage.Place]:
    """What a sharded checkpoint of this name holds, which must be all that is there."""
    found = storage.children(target) if target.is_dir() else []
    if not all(is_part_of_one(each.name) for each in found):
        raise OSError("a folder of that name holds something else")
    return found


def _write_to_disk(checkpoint: dict[str, Any], target: pathlib.Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        with open(partial, "wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        replace(partial, target)
    except Exception:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def write(checkpoint: dict[str, Any], path: Path) -> None:
    checkpoint, target = without_secrets(checkpoint), storage.at(path)
    try:
        if isinstance(target, pathlib.Path):
            return _write_to_disk(checkpoint, target)
        replaced = earlier_parts(target)
        with storage.writing(target) as file:
            torch.save(checkpoint, file)
        for part in replaced:
            storage.remove_tree(part)
        return None
    except Exception as error:
        # torch reports a failed write as its own error, raised while closing.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise DDPXError(
            f"Could not write the checkpoint {path}: {cause}. Any earlier one is unchanged."
        ) from error
