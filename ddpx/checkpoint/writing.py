"""Write a checkpoint whole, or not at all."""

import pathlib
from collections.abc import Callable
from typing import Any

import torch

from ddpx import storage
from ddpx.checkpoint.folder_format import LATEST, REST, is_part_of_one
from ddpx.checkpoint.reading import KEY, LEFT_OUT, RECORDS, Path
from ddpx.errors import DDPXError
from ddpx.nested import TiedCopies, map_tensors
from ddpx.storage import atomic, secrets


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
    """Stamp the oldest format that can hold the checkpoint, so that earlier releases can read it."""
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
    if isinstance(path, pathlib.Path):
        atomic.remove(path)
        return
    if path.is_dir():
        (path / LATEST).unlink(missing_ok=True)
    path.remove_tree()


def earlier_parts(target: storage.Place) -> list[storage.Place]:
    """The entries of a sharded checkpoint of this name. A folder that holds anything else is refused."""
    found = storage.children(target) if target.is_dir() else []
    if isinstance(target, pathlib.Path):  # It is replaced as a whole.
        is_checkpoint = not found or target.is_symlink() or any(each.name in (REST, LATEST) for each in found)
    else:
        is_checkpoint = all(is_part_of_one(each.name) for each in found)
    if not is_checkpoint:
        raise OSError("a folder of that name holds something else")
    return found


def failure(path: Path, cause: object) -> DDPXError:
    return DDPXError(f"Could not write the checkpoint {path}: {cause}. Any earlier one is unchanged.")


def write(checkpoint: dict[str, Any], path: Path) -> None:
    checkpoint, target = without_secrets(checkpoint), storage.at(path)
    try:
        replaced = earlier_parts(target)
        with storage.writing(storage.with_parent(target), is_only_writer=True) as file:
            torch.save(checkpoint, file)
        if isinstance(target, storage.Remote):
            for part in replaced:
                storage.remove_tree(part)
    except Exception as error:
        # torch reports a failed write as its own error, raised while closing.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise failure(path, cause) from error
