"""Read the rows of one file as a stream, each with the place that an error should name."""

import csv
import itertools
import json
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fsspec.compression import compr
from fsspec.utils import infer_compression

from ddpx import storage
from ddpx.errors import DDPXError

from .pretrained import require
from .text_files import decode

MOST_CHARACTERS_A_ROW = 2**26
_LINES_ABOVE_A_HEADER = 20
_CHARACTERS_A_PASSAGE = 2**16
_ROWS_AT_A_TIME = 256


class Row(NamedTuple):
    where: str
    # By name, in lower case.
    fields: dict[str, Any]

    def fault(self, cause: str) -> DDPXError:
        return DDPXError(f"{self.where}: {cause}.")


def row_of(where: str, fields: dict[Any, Any]) -> Row:
    named = {str(name).strip().lower(): value for name, value in fields.items()}
    if len(named) < len(fields):
        raise DDPXError(
            f"{where}: two of its names differ only in letter case: {', '.join(map(str, fields))}."
        )
    return Row(where, named)


def _lines(file: Any, name: str) -> Iterator[tuple[int, str]]:
    number = length = 0
    unfinished: list[str] = []
    for piece in decode(file, name):
        *ended, rest = piece.split("\n")
        for line in ended:
            number, line, unfinished, length = number + 1, "".join([*unfinished, line]), [], 0
            yield number, line
        unfinished.append(rest)
        if (length := length + len(rest)) > MOST_CHARACTERS_A_ROW:
            raise DDPXError(f"{name}, line {number + 1}, has over {MOST_CHARACTERS_A_ROW:,} characters.")
    if length:
        yield number + 1, "".join(unfinished)


def _json_lines(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in _lines(file, name):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            fields = f" ({getattr(error, 'msg', error)})"
        if not isinstance(fields, dict):
            cause = fields if isinstance(fields, str) and fields.startswith(" (") else ""
            raise DDPXError(
                f"{name}, line {number}: it is no JSON object{cause}. Write one object on each line."
            )
        yield row_of(f"{name}, line {number}", fields)


def _passages(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    """Plain text. Empty lines part its rows."""
    lines: list[str] = []
    first = length = 0
    for number, line in itertools.chain(_lines(file, name), [(0, "")]):
        if line.strip():
            first, length = first if lines else number, length + len(line)
            lines.append(line)
        if lines and (not line.strip() or length > _CHARACTERS_A_PASSAGE):
            yield Row(f"{name}, line {first}", {columns[0]: "\n".join(lines)})
            lines, length = [], 0


def _table(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    """The header is the first line that names a column that is wanted, and it shows the separator."""
    csv.field_size_limit(MOST_CHARACTERS_A_ROW)
    lines = _lines(file, name)
    filled = (each for each in lines if each[1].strip())
    candidates = (
        (number, separator, [cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator))])
        for number, line in itertools.islice(filled, _LINES_ABOVE_A_HEADER)
        for separator in ("\t,;|" if ".tsv" in name.lower() else ",;\t|")
    )
    above, separator, header = next((each for each in candidates if set(each[2]) & set(columns)), (0, "", []))
    if not header:
        raise DDPXError(f"{name} has no header with a column named {' or '.join(columns)}.")
    if repeated := [each for each in columns if header.count(each) > 1]:
        raise DDPXError(f"{name}, line {above}: two columns are named {repeated[0]}.")
    reader = csv.reader((f"{line}\n" for _, line in lines), delimiter=separator, strict=True)
    while True:
        where = f"{name}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DDPXError(f"{where}: its quotes do not pair up ({error}).") from error
        if cells is None:
            return
        if any(map(str.strip, cells)):
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise DDPXError(
                    f"{where}: it has {len(cells)} cells, and the header {len(header)}. "
                    f"Put a cell that holds {separator!r} in double quotes."
                )
            yield Row(where, dict(zip(header, cells, strict=False)))


def _of_batches(batches: Any, name: str) -> Iterator[Row]:
    for number, fields in enumerate((each for batch in batches for each in batch.to_pylist()), 1):
        yield row_of(f"{name}, row {number}", fields)


def _parquet(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    table = require("pyarrow.parquet", "data").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    wanted = [each for each in table.schema_arrow.names if each.strip().lower() in columns] or None
    return _of_batches(table.iter_batches(_ROWS_AT_A_TIME, columns=wanted, use_threads=False), name)


def _arrow(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    """As `datasets` writes with `save_to_disk`."""
    return _of_batches(require("pyarrow.ipc", "data").open_stream(file), name)


def _shard(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    library = require("webdataset.tariterators", "data")
    # macOS adds a hidden file for each real one.
    members = library.tar_file_iterator(file, select_files=lambda each: posixpath.basename(each)[:1] != ".")
    for sample in library.group_by_keys(member | {"__url__": name} for member in members):
        where = f"{name}, sample {sample['__key__']}"
        try:
            described = json.loads(sample.pop("json", b"{}"))
            texts = {
                new: sample.pop(old).decode("utf-8-sig")
                for old, new in (("txt", "text"), ("cls", "label"))
                if old in sample
            }
        except ValueError as error:
            raise DDPXError(f"{where}: its JSON or text cannot be read ({error}).") from error
        yield row_of(where, (described if isinstance(described, dict) else {}) | sample | texts)


_READERS: dict[str, Callable[[Any, str, Sequence[str]], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json_lines),
    **dict.fromkeys((".csv", ".tsv"), _table),
    **dict.fromkeys((".tar", ".tgz"), _shard),
    ".txt": _passages,
    ".parquet": _parquet,
    ".arrow": _arrow,
}
KINDS = tuple(_READERS)


def _bare(location: str) -> str:
    """In lower case, and without the query of a signed URL."""
    return (location.partition("?")[0] if location.startswith(("http://", "https://")) else location).lower()


def kind_of(name: str) -> str:
    """Its extension, less that of its compression."""
    stem, extension = posixpath.splitext(_bare(name))
    return posixpath.splitext(stem)[1] if extension in (".gz", ".bz2", ".xz", ".zst") else extension


def read_rows(location: str, columns: Sequence[str]) -> Iterator[Row]:
    """`columns` are the names that the caller can use. The first is the one for plain text."""
    try:
        with storage.at(location).open("rb") as file:
            unpack = compr[None if kind_of(location) == ".tgz" else infer_compression(_bare(location))]
            for row in _READERS[kind_of(location)](unpack(file, mode="rb"), location, columns):
                if any(value not in (None, "") for value in row.fields.values()):
                    yield row
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        raise DDPXError(f"Cannot read {location}: {getattr(error, 'strerror', None) or error}.") from error
