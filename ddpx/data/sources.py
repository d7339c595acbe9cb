"""Find the parts of a stream: files by folder or pattern, or the shards of a Hugging Face data set."""

import collections
import contextlib
import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ddpx import storage
from ddpx.data import splits
from ddpx.data.formats import KINDS, NoRowError, arrow_rows, kind_of, read_rows, stem_of
from ddpx.data.rows import Row
from ddpx.data.splits import TEST, TRAIN, VAL
from ddpx.data.text_files import read_pieces
from ddpx.errors import DDPXError, listed
from ddpx.host.imports import require
from ddpx.storage import secrets

log = logging.getLogger(__name__)
# Files that lie beside data. No content tells a licence from a book, so these go by their names.
_ABOUT_THE_DATA = re.compile(
    r"(read_?me|licen[cs]e|copying|notice|citation|changelog|requirements|(sha\d*|md5|check)sums?)(\W.*)?\.txt"
    r"|cache-.*\.arrow|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
_MOST_FILES_OPENED_TO_TELL = 100
MOST_NAMED = 10
# For shards that are not whole files. It only balances the readers.
_ASSUMED_BYTES = 2**28


class DataFile(NamedTuple):
    """A file of rows, or a shard of a Hugging Face data set."""

    name: str
    size: int
    # Takes the names of the columns that are wanted.
    read: Callable[[Sequence[str]], Iterator[Row]]


Splits = dict[str, list[DataFile]]


def _account(location: str, used: dict[str, list[str]], left_out: dict[str, list[str]]) -> str:
    groups = used | {f"left out, {reason}": names for reason, names in left_out.items()}
    lines = [f"  {label}: {listed(names, MOST_NAMED)}" for label, names in groups.items() if names]
    return "\n".join([f"Files of {location}:", *lines])


def _below(folder: storage.Place) -> dict[str, int]:
    """The sizes of its files, by their paths from it, without hidden ones and folders such as `__MACOSX`."""
    files = storage.listing(folder)
    found: dict[str, int] = {}
    for child in storage.children(folder):
        if child.name.startswith("."):
            continue
        if child.name in files and not (isinstance(child, Path) and child.is_dir()):
            found[child.name] = files[child.name].st_size
        elif not child.name.startswith("__"):
            found |= {f"{child.name}/{name}": size for name, size in _below(child).items()}
    return found


def _file(location: str, size: int) -> DataFile:
    if kind_of(location) not in KINDS:
        raise DDPXError(
            f"{location} is of no known kind. Its name must end in one of {', '.join(KINDS)}. "
            "Save a spreadsheet as CSV."
        )
    return DataFile(location, max(size, 1), partial(read_rows, location))


class _Folder:
    """Sorts a folder's files into splits, and keeps the reason for each that it leaves out."""

    def __init__(self, path: storage.Place, columns: Sequence[str]) -> None:
        self._path, self._columns = path, columns
        self._sizes = _below(path)
        self._names = list(self._sizes)
        self._left_out: dict[str, list[str]] = collections.defaultdict(list)

    def _leave_out(self, reason: str, is_left_out: Callable[[str], Any]) -> None:
        dropped = dict.fromkeys(filter(is_left_out, self._names))
        self._left_out[reason] += dropped
        self._names = [name for name in self._names if name not in dropped]

    def _first_row(self, name: str) -> dict[str, Any] | None:
        """None for a file that is empty or broken, which its reader reports in its turn."""
        try:
            with contextlib.closing(read_rows(str(self._path / name), self._columns)) as rows:
                return next((row.fields for row in rows), None)
        except NoRowError:
            return {}
        except DDPXError:
            return None

    def _keep_saved_shards(self) -> None:
        """`save_to_disk` lists its shards in a state.json, and does not remove an earlier save's."""
        for state in (name for name in self._sizes if posixpath.basename(name) == "state.json"):
            if isinstance(shards := (self._first_row(state) or {}).get("_data_files"), list):
                folder = posixpath.dirname(state)
                beside = {name for name in self._names if posixpath.dirname(name) == folder}
                own = {posixpath.join(folder, each["filename"]) for each in shards}
                self._leave_out("not among the saved shards", (beside - own).__contains__)

    def _keep_data(self) -> None:
        self._leave_out("of no known kind", lambda name: kind_of(name) not in KINDS)
        self._leave_out("not data", lambda name: _ABOUT_THE_DATA.fullmatch(posixpath.basename(name)))
        self._keep_saved_shards()
        plain = [name for name in self._names if name.lower().endswith((".json", ".csv", ".tsv"))]
        if len(plain) <= _MOST_FILES_OPENED_TO_TELL and len(self._names) > 1:
            first_rows = ((name, self._first_row(name)) for name in plain)
            others = {name for name, row in first_rows if row is not None and not row.keys() & self._columns}
            if len(others) < len(self._names):
                self._leave_out("with none of the columns", others.__contains__)
        if any(kind_of(name) != ".txt" for name in self._names):
            self._leave_out(
                "plain text beside other data",
                lambda name: kind_of(name) == ".txt" and not splits.is_named_for_a_split(name),
            )

    def _keep_one_of_each(self) -> None:
        """A file may be there twice, as after `gunzip -k` or a conversion to Parquet."""
        stems, seen = collections.Counter(map(stem_of, self._names)), []

        def is_a_copy(name: str) -> bool:
            if stems[stem_of(name)] == 1 or not (row := self._first_row(name)):
                return False
            seen.append((stem_of(name), {key: row[key] for key in row.keys() & self._columns}))
            return seen[-1] in seen[:-1]

        self._leave_out("a copy in another format", is_a_copy)

    def every_source(self) -> list[DataFile]:
        self._keep_data()
        self._keep_one_of_each()
        account = _account(str(self._path), {"to read": self._names}, self._left_out)
        if not self._names:
            raise DDPXError(f"{self._path} has no files to read.\n{account}")
        log.info("%s", account)
        return [_file(str(self._path / name), self._sizes[name]) for name in self._names]

    def sources(self, by_split: bool, subset: str | None) -> Splits:
        self._keep_data()
        card = "".join(read_pieces(self._path / "README.md")) if "README.md" in self._sizes else ""
        split_of = splits.by_card(self._names, card, str(self._path), subset)
        self._leave_out("in no split", lambda name: name not in split_of)
        uses = {TRAIN: TRAIN, VAL: VAL}
        if not by_split:
            chosen = next((each for each in (VAL, TEST, TRAIN) if each in split_of.values()), None)
            uses = {chosen: TRAIN} if chosen else {}
        for split in sorted(set(split_of.values()) - set(uses)):
            self._leave_out(
                f"in the split {split}", {n for n in split_of if split_of[n] == split}.__contains__
            )
        self._keep_one_of_each()
        used = {each: [name for name in self._names if uses[split_of[name]] == each] for each in (TRAIN, VAL)}
        account = _account(str(self._path), used if by_split else {VAL: used[TRAIN]}, self._left_out)
        if not used[TRAIN]:
            raise DDPXError(
                f"{self._path} has no files to {'train on' if by_split else 'read'}. To choose "
                f"files yourself, give a pattern, such as {self._path / 'NAME*'}.\n{account}"
            )
        log.info("%s", account)
        return {
            split: [_file(str(self._path / name), self._sizes[name]) for name in names]
            for split, names in used.items()
        }


def _matching(pattern: str, label: str) -> list[DataFile]:
    """A pattern is the user's own choice of files, whatever splits they are named for."""
    sizes: dict[str, int] = {}
    about: list[str] = []
    for each in require("braceexpand", "data").braceexpand(pattern) if "{" in pattern else [pattern]:
        if "*" not in each:
            try:
                sizes[each] = storage.at(each).stat().st_size
            except FileNotFoundError:
                raise DDPXError(f"There is no file or folder {each}.") from None
            continue
        for name, size in sorted(storage.matches(each).items()):
            if _ABOUT_THE_DATA.fullmatch(posixpath.basename(name)):
                about.append(name)
            elif not posixpath.basename(name).startswith("."):
                sizes[name] = size
    if not sizes:
        raise DDPXError(f"No file of data matches {pattern}.")
    log.info("%s", _account(pattern, {label: list(sizes)}, {"not data": about}))
    return [_file(name, size) for name, size in sizes.items()]


def files_at(
    location: str, by_split: bool, columns: Sequence[str] = ("text",), subset: str | None = None
) -> Splits:
    """The files to train on and to validate on. Without `by_split`, `train` has those to evaluate."""
    location = secrets.hidden(location)  # Rows carry their file's name into errors and predictions.
    label = TRAIN if by_split else VAL
    try:
        if (path := storage.at(location)).is_dir():
            return _Folder(path, columns).sources(by_split, subset)
        if subset:
            raise DDPXError(f"data.subset is set, but {location} is no folder.")
        if not path.is_file():
            return {TRAIN: _matching(location, label), VAL: []}
        log.info("File to %s: %s", "train on" if by_split else "read", location)
        return {TRAIN: [_file(location, path.stat().st_size)], VAL: []}
    except OSError as error:
        raise DDPXError(f"Cannot list {location}: {error}.") from error


def every_file_at(location: str, columns: Sequence[str]) -> list[DataFile]:
    """The files to predict on, whatever splits their names or a card put them in."""
    try:
        if (path := storage.at(secrets.hidden(location))).is_dir():
            return _Folder(path, columns).every_source()
    except OSError as error:
        raise DDPXError(f"Cannot list {secrets.hidden(location)}: {error}.") from error
    return files_at(location, False, columns)[TRAIN]


def _of_shard(shard: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    try:
        # Plain iteration would split the shard among a loader's workers once more.
        yield from arrow_rows(shard.with_format("arrow").iter(batch_size=64), name)
    except (OSError, ValueError, TypeError) as error:
        raise DDPXError(f"Cannot read {name}: {error}") from error


def _shards(data: Any, files: Sequence[str], label: str) -> Iterator[DataFile]:
    size_of = require("datasets.utils.file_utils", "data").xgetsize
    for index in range(data.num_shards):
        name, size = f"{label} shard {index}", _ASSUMED_BYTES
        if len(files) == data.num_shards:
            name, size = files[index], max(size_of(files[index]), 1)
        yield DataFile(name, size, partial(_of_shard, data.shard(data.num_shards, index), name))


def dataset_shards(name: str, subset: str | None) -> Splits:
    found: Splits = {TRAIN: [], VAL: []}
    left_out = {}
    try:
        builder = require("datasets", "data").load_dataset_builder(name, subset)
        for theirs, data in (loaded := builder.as_streaming_dataset()).items():
            files = list((builder.config.data_files or {}).get(theirs, ()))
            if (split := splits.usual_name(theirs)) in found:
                found[split] += _shards(data, files, f"{name}, {theirs}")
            else:
                left_out[f"in the split {theirs}"] = files
    except (OSError, ValueError, RuntimeError) as error:
        raise DDPXError(f"Cannot load data.dataset={name}: {error}") from error
    if not found[TRAIN]:
        raise DDPXError(f"data.dataset={name} has no split train, but {', '.join(loaded)}.")
    used = {split: [each.name for each in sources] for split, sources in found.items()}
    log.info("%s", _account(name, used, left_out))
    return found
