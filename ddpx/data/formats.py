"""Read the rows of one file as a stream, in the format that its extension names."""

import csv
import io
import itertools
import json
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

from ddpx import storage
from ddpx.data.json_values import json_values
from ddpx.data.rows import MOST_CHARACTERS_A_ROW, Row, is_empty, row_of
from ddpx.data.text_files import decode
from ddpx.errors import DDPXError
from ddpx.host.imports import require

_LINES_ABOVE_A_HEADER = 20
_CHARACTERS_A_PASSAGE = 2**16
_ROWS_AT_A_TIME = 256


class NoRowError(DDPXError):
    """A file is sound, but does not hold rows with a wanted column."""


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


def _json(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    for where, value in json_values(decode(file, name), name):
        if not isinstance(value, dict):
            raise NoRowError(
                f"{where}: it is no JSON object. Write an array of objects, or one on each line."
            )
        yield row_of(where, value)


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


def _records(
    lines: Iterator[tuple[int, str]], name: str, separator: str, width: int
) -> Iterator[tuple[str, list[str]]]:
    """Many files with tabs quote nothing. A quotation mark is text there if each line is a whole row."""
    taken: list[tuple[int, str]] = []

    def noted() -> Iterator[str]:
        for each in lines:
            taken.append(each)
            yield f"{each[1]}\n"

    reader = csv.reader(noted(), delimiter=separator, strict=True)
    while True:
        taken.clear()
        try:
            cells, error = next(reader, None), None
        except csv.Error as raised:
            cells, error = [], raised
        if cells is None:
            return
        may_be_plain = separator == "\t" and width > 1 and (error or len(taken) > 1)
        if may_be_plain and all(line.count("\t") == width - 1 for _, line in taken if line):
            yield from ((f"{name}, line {number}", line.split("\t")) for number, line in taken)
        elif error:
            raise DDPXError(f"{name}, line {taken[0][0]}: its quotes do not pair up ({error}).") from error
        else:
            yield f"{name}, line {taken[0][0]}", cells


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
        raise NoRowError(f"{name} has no header with a column named {', '.join(columns[:6])} or the like.")
    if repeated := [each for each in columns if header.count(each) > 1]:
        raise DDPXError(f"{name}, line {above}: two columns are named {repeated[0]}.")
    for where, cells in _records(lines, name, separator, len(header)):
        if any(map(str.strip, cells)):
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise DDPXError(
                    f"{where}: it has {len(cells)} cells, and the header {len(header)}. "
                    f"Put a cell that holds {separator!r} in double quotes."
                )
            yield Row(where, dict(zip(header, cells, strict=False)))


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives a struct the keys of all rows, with nulls, and keeps a field of any JSON as text."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        item = kind.value_type
        return [_as_written(each, item) for each in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        given = (field for field in kind.fields if value[field.name] is not None)
        return {field.name: _as_written(value[field.name], field.type) for field in given}
    return value


def arrow_rows(batches: Iterable[Any], name: str, unread: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of Arrow's tables or batches. They have the `unread` columns too, with no values."""
    numbers = itertools.count(1)
    for batch in batches:
        kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        for start in range(0, batch.num_rows, _ROWS_AT_A_TIME):
            for fields in batch.slice(start, _ROWS_AT_A_TIME).to_pylist(maps_as_pydicts="strict"):
                written = {key: _as_written(value, kinds[key]) for key, value in fields.items()}
                yield row_of(f"{name}, row {next(numbers)}", written | dict.fromkeys(unread))


def _parquet(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    table = require("pyarrow.parquet", "data").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    names = table.schema_arrow.names
    wanted = [each for each in names if each.strip().lower() in columns] or names
    batches = table.iter_batches(_ROWS_AT_A_TIME, columns=wanted, use_threads=False)
    return arrow_rows(batches, name, [each for each in names if each not in wanted])


def _arrow(file: Any, name: str, columns: Sequence[str]) -> Iterator[Row]:
    """`datasets` saves Arrow's stream format. Its file format starts with its name."""
    ipc = require("pyarrow.ipc", "data")
    if not file.peek(6).startswith(b"ARROW1"):
        return arrow_rows(ipc.open_stream(file), name)
    batches = ipc.open_file(file)
    return arrow_rows(map(batches.get_batch, range(batches.num_record_batches)), name)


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
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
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


def stem_of(name: str) -> str:
    """In lower case, less its extension and that of its compression."""
    return _bare(name).rpartition(kind_of(name))[0]


def _decompressed(file: Any, location: str) -> Any:
    if _bare(location).endswith(".zst"):  # Python has no such codec before 3.14.
        return io.BufferedReader(require("pyarrow", "data").CompressedInputStream(file, "zstd"))
    return compr[None if kind_of(location) == ".tgz" else infer_compression(_bare(location))](file, mode="rb")


def class_names(location: str, column: str) -> dict[str, str]:
    """The names that `datasets` saves in a Parquet file for a column's numbers. -1 is no label."""
    if not _bare(location).endswith(".parquet"):
        return {}
    try:
        with storage.at(location).open("rb") as file:
            saved = (require("pyarrow.parquet", "data").read_schema(file).metadata or {}).get(b"huggingface")
        features = json.loads(saved or "{}").get("info", {}).get("features", {})
    except (OSError, ValueError):  # The file's reader says what is wrong with it.
        return {}
    found = (each for name, each in features.items() if name.strip().lower() == column and "names" in each)
    return {str(number): name for each in found for number, name in enumerate(["", *each["names"]], -1)}


def read_rows(location: str, columns: Sequence[str]) -> Generator[Row, None, None]:
    """`columns` are the names that the caller can use. The first is the one for plain text."""
    try:
        with storage.at(location).open("rb") as file:
            for row in _READERS[kind_of(location)](_decompressed(file, location), location, columns):
                if not all(map(is_empty, row.fields.values())):
                    yield row
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise DDPXError(f"Cannot read {location}: {getattr(error, 'strerror', None) or error}.") from error
