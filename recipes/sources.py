"""Find the parts of a stream: files by folder or pattern, or the shards of a Hugging Face dataset."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ddpx import storage
from ddpx.errors import DDPXError
from ddpx.storage import secrets

from .pretrained import require
from .rows import KINDS, Row, kind_of, read_rows, row_of

log = logging.getLogger(__name__)
_SPLIT = re.compile(r"(?:^|/)(?:(val|valid|validation|dev|eval)|(test))(?![a-z])", re.IGNORECASE)
# A dataset's shards do not say how large they are.
_ASSUMED_BYTES = 2**28


class Source(NamedTuple):
    name: str
    size: int
    # Takes the names of the columns that are wanted.
    read: Callable[[Sequence[str]], Iterator[Row]]


def _below(folder: storage.Place) -> dict[str, int]:
    """The sizes of its files, by their paths from it, less hidden ones and archivers' droppings."""
    files = storage.listing(folder)
    found: dict[str, int] = {}
    for child in storage.children(folder):
        if child.name.startswith((".", "__MACOSX")):
            continue
        if child.name not in files or (isinstance(child, Path) and child.is_dir()):
            found |= {f"{child.name}/{name}": size for name, size in _below(child).items()}
        else:
            found[child.name] = files[child.name].st_size
    return found


def _file(location: str, size: int) -> Source:
    if kind_of(location) not in KINDS:
        raise DDPXError(f"{location} is of no known kind. Its name must end in one of {', '.join(KINDS)}.")
    return Source(location, max(size, 1), partial(read_rows, location))


def _matching(pattern: str) -> Iterator[Source]:
    for each in require("braceexpand", "data").braceexpand(pattern) if "{" in pattern else [pattern]:
        if "*" in each:
            for name, size in sorted(storage.matches(each).items()):
                if not Path(name).name.startswith("."):
                    yield _file(name, size)
        else:
            try:
                yield _file(each, storage.at(each).stat().st_size)
            except FileNotFoundError:
                raise DDPXError(f"There is no file or folder {each}.") from None


def files_at(location: str, by_split: bool) -> dict[str, list[Source]]:
    """With `by_split`, a folder's files are in the split that their paths name, or else for training."""
    splits: dict[str, list[Source]] = {"train": [], "val": [], "test": []}
    location = secrets.hidden(location)  # Rows carry their file's name into errors and predictions.
    try:
        if (place := storage.at(location)).is_file():
            splits["train"] = [_file(location, place.stat().st_size)]
        elif place.is_dir():
            # In a folder, files of plain JSON describe the data.
            found = {name: size for name, size in _below(place).items() if kind_of(name) in KINDS}
            for name, size in (
                {n: s for n, s in found.items() if kind_of(n) not in (".json", ".txt")} or found
            ).items():
                named = _SPLIT.search(name) if by_split else None
                splits["train" if not named else "val" if named[1] else "test"].append(
                    _file(str(place / name), size)
                )
        else:
            splits["train"] = list(_matching(location))
    except OSError as error:
        raise DDPXError(f"Cannot list {location}: {error}.") from error
    if splits["test"]:
        log.info("Leaving out %d test file(s), such as %s.", len(splits["test"]), splits["test"][0].name)
    if not splits["train"]:
        raise DDPXError(
            f"{location} has no files to read. Their names must end in one of {', '.join(KINDS)}."
        )
    return splits


def _of_shard(shard: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    number = 0
    try:
        # Plain iteration would split the shard among a loader's workers once more.
        for number, fields in enumerate(_as_one_process(shard), 1):
            yield row_of(f"{name}, row {number}", fields)
    except (OSError, ValueError, TypeError) as error:
        raise DDPXError(f"Cannot read {name} past row {number}: {error}") from error


def _as_one_process(shard: Any) -> Iterator[dict[str, Any]]:
    for batch in shard.iter(batch_size=64):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def dataset_shards(name: str, subset: str | None) -> dict[str, list[Source]]:
    try:
        loaded = require("datasets", "data").load_dataset(name, subset, streaming=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise DDPXError(f"Cannot load data.dataset={name}: {error}") from error
    if "train" not in loaded:
        raise DDPXError(f"data.dataset={name} has no split train, but {', '.join(loaded)}.")
    is_small = Path(name).is_dir() and sum(_below(Path(name)).values()) < _ASSUMED_BYTES
    splits: dict[str, list[Source]] = {"train": [], "val": []}
    for split, theirs in (("train", "train"), ("val", "validation")):
        for index in range(loaded[theirs].num_shards if theirs in loaded else 0):
            shard, label = (
                loaded[theirs].shard(loaded[theirs].num_shards, index),
                f"{name}, {theirs} shard {index}",
            )
            shard = shard.decode(False) if shard.features else shard
            splits[split].append(
                Source(label, 1 if is_small else _ASSUMED_BYTES, partial(_of_shard, shard, label))
            )
    return splits
