"""Places for files: a `pathlib.Path` on a disk, or a `Remote` at an fsspec URL, with the same methods.

An object store shows a file only once it is whole, so a write goes straight to its target. Nothing here uses
fsspec's `mv`, `cp` or `rm`, which take `[...]` for a pattern, nor `exists`, which takes any error for "no".
"""

import contextlib
import io
import itertools
import json
import os
import posixpath
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from ddpx.errors import DDPXError

T = TypeVar("T")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# The clients retry too, so a store that is down makes each attempt slow.
_PAUSES, _PATIENCE_SECONDS = (0.2, 0.5, 1, 2, 4, 8), 45
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_BLOCK_BYTES = 2**23


class Status(NamedTuple):
    st_size: int
    st_mtime: float


def _status(found: Mapping[str, Any]) -> Status:
    """Each client has its own name and type for the time."""
    moment = next(
        (found[key] for key in ("LastModified", "mtime", "last_modified", "created") if key in found), 0
    )
    return Status(found["size"], moment.timestamp() if hasattr(moment, "timestamp") else float(moment or 0))


def _retried(action: Callable[[], T]) -> T:
    """Whatever a client raises comes out as an OSError."""
    first_failure = None
    for attempt in itertools.count():
        try:
            return action()
        except _LASTING:
            raise
        except Exception as error:
            first_failure = first_failure or time.monotonic()
            is_lasting = isinstance(error, ValueError | TypeError | NotImplementedError)
            is_late = attempt == len(_PAUSES) or time.monotonic() - first_failure > _PATIENCE_SECONDS
            if is_lasting or is_late or "credentials" in type(error).__name__.lower():
                raise OSError(str(error) or type(error).__name__) from error
            time.sleep(_PAUSES[attempt])
    raise AssertionError


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so one that fails is all that is repeated."""

    # torch's reader reports something else in its place.
    failure: OSError | None = None

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        try:
            data = self._fetch(self._position, end) if end > self._position else b""
        except OSError as error:
            self.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_BLOCK_BYTES), b""))


@dataclass(frozen=True)
class Remote:
    filesystem: Any
    key: str
    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Remote":
        return Remote(self.filesystem, f"{self.key}/{name}", f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> "Remote":
        return Remote(self.filesystem, posixpath.dirname(self.key), posixpath.dirname(self.url))

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        def attempt() -> Any:
            self.filesystem.invalidate_cache()  # Other processes write here too.
            return getattr(self.filesystem, method)(*args, **kwargs)

        return _retried(attempt)

    def _kind(self) -> str | None:
        try:
            return self._call("info", self.key)["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def stat(self) -> Status:
        return _status(self._call("info", self.key))

    def listing(self) -> dict[str, Status]:
        found = self._call("ls", self.key, detail=True)
        return {posixpath.basename(each["name"]): _status(each) for each in found if each["type"] == "file"}

    def iterdir(self) -> list["Remote"]:
        keys = (key.rstrip("/") for key in self._call("ls", self.key, detail=False))
        return [self / name for name in sorted({posixpath.basename(key) for key in keys if key != self.key})]

    def open(self, mode: str = "rb") -> BinaryIO:
        assert mode == "rb", "Use `writing`."
        if (found := self._call("info", self.key))["type"] == "directory":
            raise IsADirectoryError(f"{self} is a folder")
        fetch = lambda start, end: self._call("cat_file", self.key, start=start, end=end)  # noqa: E731
        return io.BufferedReader(_Ranges(fetch, found["size"]), _BLOCK_BYTES)

    def read_bytes(self) -> bytes:
        return self._call("cat_file", self.key)

    def upload(self, file: Path) -> None:
        self._call("put_file", str(file), self.key)

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok):
            self._call("rm_file", self.key)

    def files(self) -> list["Remote"]:
        """This one if it is a file, or else all that are below it."""
        if (kind := self._kind()) != "directory":
            return [self] if kind else []
        return [file for child in self.iterdir() for file in child.files()]

    def rename(self, target: "Remote") -> "Remote":
        """A copy, so for rare use only."""
        files = self.files()
        for file in files:
            self._call("cp_file", file.key, target.key + file.key.removeprefix(self.key))
        for file in files:
            file.unlink()
        return target


Place = Path | Remote


def is_url(location: Any) -> bool:
    return "://" in str(location) and not str(location).startswith(("file://", "local://"))


def at(location: Any, storage_options: Mapping[str, Any] | None = None) -> Place:
    """The place that a path or a URL names."""
    if isinstance(location, Remote):
        return location
    text = os.fspath(location)
    if not is_url(text):
        return Path(text.partition("://")[2] or text).expanduser()
    import fsspec

    protocol = text.partition("://")[0]
    try:
        filesystem, key = fsspec.core.url_to_fs(text, **(storage_options or {}))
    except ImportError as error:
        cure = f"In the ddpx checkout run `pip install '.[{_EXTRAS.get(protocol)}]'`."
        raise DDPXError(
            f"{text} needs a client for {protocol}. {cure if protocol in _EXTRAS else error}"
        ) from error
    except (ValueError, TypeError) as error:
        raise DDPXError(f"Cannot open {text}: {error}.") from error
    return Remote(filesystem, key.rstrip("/"), text.rstrip("/"))


def configure(locations: Iterable[Any], storage_options: Mapping[str, Any]) -> None:
    """Make these fsspec's defaults for the URLs' store, so that libraries and child processes have them."""
    if not storage_options:
        return
    protocols = {str(each).partition("://")[0] for each in locations if is_url(each)} - {"hf", "sqlite"}
    if len(protocols := protocols - {"http", "https"} or protocols) != 1:
        raise DDPXError(
            f"storage_options needs URLs of one kind, and has {' and '.join(sorted(protocols)) or 'none'}. "
            "For several kinds, set fsspec's FSSPEC_S3, FSSPEC_GS and so on, each to its options in JSON."
        )
    import fsspec.config

    options = fsspec.config.conf.setdefault(protocol := protocols.pop(), {})
    options.update(storage_options)
    os.environ[f"FSSPEC_{protocol.upper()}"] = json.dumps(options)


def children(folder: Place) -> list[Place]:
    """None if there is no such folder. Any other failure raises."""
    try:
        return sorted(folder.iterdir(), key=str)
    except FileNotFoundError:
        return []


def listing(folder: Place) -> dict[str, Status]:
    """Its files by name. For a URL, that is one request."""
    if isinstance(folder, Remote):
        return folder.listing()
    found = {}
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may have removed it.
            status = file.stat()
            found[file.name] = Status(status.st_size, status.st_mtime)
    return found


@contextlib.contextmanager
def writing(target: Place) -> Iterator[BinaryIO]:
    """A file that appears under its name only once it is whole. For a URL, it is first a temporary one."""
    if isinstance(target, Remote):
        with tempfile.NamedTemporaryFile(prefix="ddpx-") as staged:
            yield staged.file  # type: ignore[misc]
            staged.flush()
            target.upload(Path(staged.name))
        return
    unfinished = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(unfinished, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def write(target: Place, data: bytes) -> None:
    with writing(target) as file:
        file.write(data)


def copy(source: Place, target: Place) -> None:
    if isinstance(source, Path) and isinstance(target, Remote):
        return target.upload(source)
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as given, writing(target) as made:
        return shutil.copyfileobj(given, made, _BLOCK_BYTES)


def remove_tree(place: Place) -> None:
    if isinstance(place, Path):
        return shutil.rmtree(place, ignore_errors=True)
    for file in place.files():
        file.unlink(missing_ok=True)
    return None
