"""Write an export's folder so that, however the writer is killed, the same command can run again."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ddpx import storage
from ddpx.errors import DDPXError

# It lists the export's files. It is written before them, and removed after them.
_UNFINISHED = ".ddpx-unfinished"
# As `storage.writing` names a file until it is whole.
_PARTIAL = re.compile(r"(?<![^/])\.([^/]+)\.[0-9a-f]{32}\.partial$")


def files_under(folder: storage.Place, prefix: str = "") -> dict[str, storage.Place]:
    """At any depth, by their paths from it."""
    found: dict[str, storage.Place] = {}
    for each in storage.children(folder):
        found |= files_under(each, f"{prefix}{each.name}/") if each.is_dir() else {prefix + each.name: each}
    return found


def leftovers(target: storage.Place) -> list[str]:
    """The files of an export that did not finish. Anything else in the folder is refused."""
    refusal = DDPXError(f"to={target} is not empty. Name a new folder, or remove that one.")
    if target.is_file():
        raise refusal
    top = [each.name for each in storage.children(target)]
    if _UNFINISHED not in top and any(_PARTIAL.sub(r"\1", name) != _UNFINISHED for name in top):
        raise refusal
    own = json.loads((target / _UNFINISHED).read_bytes()) if _UNFINISHED in top else []
    found = [name for name in files_under(target) if name != _UNFINISHED]
    if any(_PARTIAL.sub(r"\1", name) not in (*own, _UNFINISHED) for name in found):
        raise refusal
    return found


def _remove(target: storage.Place, names: list[str]) -> None:
    for name in sorted(names, key=lambda name: not name.endswith(".safetensors")):
        (target / name).unlink(missing_ok=True)
    for name in names if isinstance(target, Path) else ():
        for folder in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                Path(str(target), folder).rmdir()


def write(target: storage.Place, writers: dict[str, Callable[[BinaryIO], object]]) -> None:
    """In their order, so that the last, the weights, makes the folder one that loads."""
    _remove(target, leftovers(target))
    if isinstance(target, Path):
        target.mkdir(parents=True, exist_ok=True)
    storage.write(target / _UNFINISHED, json.dumps(list(writers)).encode())
    try:
        for name, writer in writers.items():
            if isinstance(path := target / name, Path):
                path.parent.mkdir(parents=True, exist_ok=True)
            with storage.writing(path) as file:
                writer(file)
    except BaseException:
        with contextlib.suppress(OSError):
            _remove(target, list(writers))
            (target / _UNFINISHED).unlink()
        raise
    (target / _UNFINISHED).unlink()
