"""Replace or remove a file or folder on a disk so that a kill leaves no half of one under its name."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


def staging_name(name: str, is_unique: bool) -> str:
    """A file's name until it is whole. Unless it is unique, the next writer clears up after a killed one."""
    return f".{name}.{uuid.uuid4().hex}.partial" if is_unique else f".{name}.partial"


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def remove(path: Path) -> None:
    if is_real_folder(path):
        shutil.rmtree(doomed := path.with_name(f".{path.name}.removed"), ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def replace(new: Path, target: Path) -> None:
    """Only a file can replace a file in one step. Otherwise the old one waits under another name."""
    previous = target.with_name(f"{target.stem}.replaced{target.suffix}")
    if is_real_folder(target) or (new.is_dir() and os.path.lexists(target)):
        remove(previous)
        target.rename(previous)
    new.replace(target)
    remove(previous)


@contextlib.contextmanager
def staging(target: Path, is_only_writer: bool = True) -> Iterator[Path]:
    """A free path, whose file or folder replaces `target` once the block succeeds.

    Where other processes may write the same target, only a file can be replaced.
    """
    remove(staged := target.with_name(staging_name(target.name, is_unique=not is_only_writer)))
    try:
        yield staged
        (replace if is_only_writer else os.replace)(staged, target)
    finally:
        with contextlib.suppress(OSError):
            remove(staged)
