"""A path at an fsspec URL, with the methods of `pathlib.Path` that ddpx uses.

Nothing here uses fsspec's `cp`, `rm` or a store's inherited `mv`, which take `[...]` for a pattern, nor
`exists`, which takes any error for "no".
"""

import contextlib
import functools
import io
import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from fsspec import AbstractFileSystem

from ddpx.errors import redacted_url
from ddpx.storage import atomic, calls
from ddpx.storage.ranges import FEWEST_BYTES, Ranges

T = TypeVar("T")
_REQUEST_BYTES = 2**23
# Each client has its own names and types for these.
_TIMES = ("LastModified", "mtime", "last_modified", "created")
_VERSIONS = ("size", "ETag", "etag", "generation", "Last-Modified", "modify", *_TIMES)


class Status(NamedTuple):
    st_size: int
    st_mtime: float


class ReplacedError(OSError):
    """Another process replaced a file in the middle of a read."""

    def __init__(self, message: str = "it was replaced while it was read") -> None:
        super().__init__(message)


def again_if_replaced(read: Callable[[], T]) -> T:
    """Call `read` again, twice at most, if a `ReplacedError` is among the causes of its failure."""
    for _ in range(2):
        try:
            return read()
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, ReplacedError):
                cause = cause.__cause__
            if cause is None:
                raise
    return read()


def _status(found: Mapping[str, Any]) -> Status:
    moment = next((found[key] for key in _TIMES if key in found), 0)
    seconds = moment.timestamp() if hasattr(moment, "timestamp") else float(moment or 0)
    return Status(found["size"] or 0, seconds)


def _version(found: Mapping[str, Any]) -> list[Any]:
    return [found.get(key) for key in _VERSIONS]


@dataclass(frozen=True, repr=False)
class Remote:
    filesystem: Any
    key: str
    # With marks in the place of its secrets.
    url: str

    def __repr__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Remote":
        return Remote(self.filesystem, f"{self.key}/{name}", f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(redacted_url(self.key))

    @property
    def parent(self) -> "Remote":
        return Remote(self.filesystem, posixpath.dirname(self.key), posixpath.dirname(self.url))

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self.filesystem, method, *args, probe=self.key, **kwargs)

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

    def _list(self, method: str, key: str) -> Any:
        """One call may be thousands of requests, so it has the time of a large transfer."""
        return self._call(method, key, detail=True, size=2**28)

    def listing(self) -> dict[str, Status]:
        found = self._list("ls", self.key)
        return {posixpath.basename(each["name"]): _status(each) for each in found if each["type"] == "file"}

    def iterdir(self) -> list["Remote"]:
        keys = (each["name"].rstrip("/") for each in self._list("ls", self.key))
        return [self / name for name in sorted({posixpath.basename(key) for key in keys if key != self.key})]

    def matches(self) -> dict[str, int]:
        """The URLs and sizes of the files that match this one, as a pattern with `*`."""
        folder = self
        while "*" in folder.key:
            folder = folder.parent
        return {
            str(folder / key.removeprefix(folder.key).lstrip("/")): _status(found).st_size
            for key, found in self._list("glob", self.key).items()
            if found["type"] != "directory"
        }

    def read_range(self, start: int, end: int) -> bytes:
        """A long range is several requests at a time, since a store limits the speed of each."""
        fetch = functools.partial(self._call, "cat_file", self.key, size=min(end - start, 4 * _REQUEST_BYTES))
        ranges = [(each, min(each + _REQUEST_BYTES, end)) for each in range(start, end, _REQUEST_BYTES)]
        return b"".join(calls.several([functools.partial(fetch, start=a, end=b) for a, b in ranges], 4))

    def open(self, mode: str = "rb") -> BinaryIO:
        """Open the file for reading. A read raises `ReplacedError` if the file has changed since."""
        assert mode == "rb", "Use `writing`."
        if (found := self._call("info", self.key))["type"] == "directory":
            raise IsADirectoryError(f"{self} is a folder")
        if (size := found["size"]) is not None and size <= FEWEST_BYTES:
            return io.BufferedReader(io.BytesIO(self._call("cat_file", self.key, size=size)))  # type: ignore
        has_ranges = not hasattr(self.filesystem, "has_ranges") or self._call("has_ranges", self.key)
        if size is None or not has_ranges:
            with tempfile.NamedTemporaryFile(prefix="ddpx-") as copy:
                self._call("get_file", self.key, copy.name, size=FEWEST_BYTES, reports=True)
                return open(copy.name, "rb")

        def fetch(start: int, end: int) -> bytes:
            with self._unless_replaced(found):
                if len(data := self.read_range(start, end)) != end - start:
                    raise OSError(f"the store sent {len(data)} bytes in place of {end - start}")
            return data

        return io.BufferedReader(Ranges(fetch, size))

    @contextlib.contextmanager
    def _unless_replaced(self, opened: Mapping[str, Any]) -> Iterator[None]:
        """A replacement may also be why the read failed."""
        failure = None
        try:
            yield
        except calls.SilenceError:
            raise
        except OSError as error:
            failure = error
        if _version(self._call("info", self.key)) != _version(opened):
            raise ReplacedError
        if failure:
            raise failure

    def read_bytes(self) -> bytes:
        def read() -> bytes:
            with self.open() as file:
                return file.read()

        return again_if_replaced(read)

    @property
    def _renames(self) -> bool:
        """A client with its own rename, as SFTP's, serves a plain file system, where half a file shows."""
        kind = type(self.filesystem)
        return not kind.async_impl and getattr(kind, "mv", AbstractFileSystem.mv) is not AbstractFileSystem.mv

    def upload(self, file: Path) -> None:
        """Upload a file, which appears under this name only once it is whole."""
        size = file.stat().st_size
        if not self._renames:
            self._call("put_file", str(file), self.key, size=size, reports=True)
            return
        if not self.parent.exists():
            self._call("makedirs", self.parent.key, exist_ok=True)
        staged = self.parent / atomic.staging_name(self.name, is_unique=True)
        try:
            self._call("put_file", str(file), staged.key, size=size, reports=True)
        except OSError:
            with contextlib.suppress(OSError):
                staged.unlink()
            raise
        with contextlib.suppress(FileExistsError):
            self._call("mv", staged.key, self.key)
        if staged.exists():  # SMB and HDFS rename only to a name that is free.
            self.unlink()
            self._call("mv", staged.key, self.key)

    def unlink(self, missing_ok: bool = False) -> None:
        if missing_ok and self._renames and not self.exists():  # FTP has one error for all causes.
            return
        with contextlib.suppress(*[FileNotFoundError] * missing_ok):
            self._call("rm_file", self.key)

    def files(self) -> list["Remote"]:
        """This path if it is a file, or else all the files below it."""
        if (kind := self._kind()) != "directory":
            return [self] if kind else []
        return [file for child in self.iterdir() for file in child.files()]

    def remove_tree(self) -> None:
        if (kind := self._kind()) == "directory":
            for child in self.iterdir():
                child.remove_tree()
            if self.is_dir():  # Some stores keep empty folders.
                with contextlib.suppress(FileNotFoundError, FileExistsError):
                    self._call("rmdir", self.key)
        elif kind:
            self.unlink(missing_ok=True)

    def rename(self, target: "Remote") -> "Remote":
        """An object store has to copy the data for this, so use it rarely."""
        if self._renames:
            self._call("mv", self.key, target.key)
            return target
        for file in self.files():
            name = target.key + file.key.removeprefix(self.key)
            self._call("cp_file", file.key, name, size=file.stat().st_size)
        self.remove_tree()
        return target
