"""Paths of two kinds with the same methods: `pathlib.Path` on a disk, and `Remote` at an fsspec URL."""

import contextlib
import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from ddpx.errors import DDPXError, install_hint
from ddpx.storage import atomic, calls, secrets
from ddpx.storage.remote import Remote, ReplacedError, Status, again_if_replaced

__all__ = ["Remote", "ReplacedError", "Status", "again_if_replaced"]

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_BLOCK_BYTES = 2**23

Place = Path | Remote


def is_url(location: Any) -> bool:
    return "://" in str(location) and not str(location).startswith(("file://", "local://"))


def _connector(url: str, options: Mapping[str, Any]) -> Callable[[], tuple[Any, str]]:
    """Import the client now, as that may be slow. The result connects, and gives it and the URL's key."""
    if "::" not in (protocol := url.partition("://")[0]):
        kind = fsspec.get_filesystem_class(protocol)
        if protocol in ("http", "https"):
            kind = importlib.import_module("ddpx.storage.web").WebFileSystem
            return lambda: (kind(**options), url)
        if kind.__module__.startswith("gcsfs.") and "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ:
            # gcsfs's default client starts gRPC, after which the fork of a loader's worker can hang.
            kind = importlib.import_module("gcsfs.core").GCSFileSystem
            return lambda: (kind(**options), kind._strip_protocol(url))
    return lambda: fsspec.core.url_to_fs(url, **options)


def at(location: Any, storage_options: Mapping[str, Any] | None = None) -> Place:
    """The `Path` or `Remote` that a path or a URL names."""
    if isinstance(location, Remote):
        return location
    text = os.fspath(location)
    if not is_url(text):
        return Path(text.partition("://")[2] or text).expanduser()
    text = secrets.hidden(text)
    protocol, url = text.partition("://")[0], secrets.revealed(text)
    try:
        filesystem, key = calls.connected(_connector(url, storage_options or {}))
    except ImportError as error:
        hint = install_hint(_EXTRAS[protocol]) if protocol in _EXTRAS else error
        raise DDPXError(f"{text} needs a client for {protocol}. {hint}") from error
    except DDPXError:
        raise
    except Exception as error:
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
    options = fsspec.config.conf.setdefault(protocol := protocols.pop(), {})
    options.update(secrets.revealed(dict(storage_options), secrets.OPTIONS))
    os.environ[f"FSSPEC_{protocol.upper()}"] = json.dumps(options)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ddpx").expanduser()


def children(folder: Place) -> list[Place]:
    """The folder's entries, of which a missing folder has none. Any other failure raises."""
    try:
        return sorted(folder.iterdir(), key=str)
    except FileNotFoundError:
        return []


def listing(folder: Place) -> dict[str, Status]:
    """The folder's files by name. For a URL, that is one request."""
    if isinstance(folder, Remote):
        return folder.listing()
    found = {}
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may have removed it.
            status = file.stat()
            found[file.name] = Status(status.st_size, status.st_mtime)
    return found


def matches(pattern: str) -> dict[str, int]:
    """The locations and sizes of the files that match a pattern with `*`."""
    if isinstance(path := at(pattern), Remote):
        return path.matches()
    found = fsspec.filesystem("file").glob(str(path), detail=True)
    return {name: each["size"] for name, each in found.items() if each["type"] != "directory"}


@contextlib.contextmanager
def writing(target: Place, is_only_writer: bool = False) -> Iterator[BinaryIO]:
    """A file that appears under its name only once it is whole. For a URL, it is first a temporary one."""
    if isinstance(target, Remote):
        with tempfile.NamedTemporaryFile(prefix="ddpx-") as staged:
            yield staged.file  # type: ignore[misc]
            staged.flush()
            target.upload(Path(staged.name))
        return
    with atomic.staging(target, is_only_writer) as path, open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write(target: Place, data: bytes) -> None:
    with writing(target) as file:
        file.write(data)


def with_parent(target: Place) -> Place:
    """Make the folder that is to hold `target`. An object store needs none."""
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
    return target


def copy(source: Place, target: Place) -> None:
    if isinstance(source, Path) and isinstance(target, Remote):
        target.upload(source)
        return

    def whole() -> None:
        with source.open("rb") as given, writing(with_parent(target)) as made:
            shutil.copyfileobj(given, made, _BLOCK_BYTES)

    again_if_replaced(whole)


def read_range(file: Place, start: int, end: int) -> bytes:
    if isinstance(file, Remote):
        return file.read_range(start, end)
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(end - start)


def remove_tree(path: Place) -> None:
    if isinstance(path, Path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.remove_tree()
