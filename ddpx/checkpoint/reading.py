"""Read a checkpoint file with no code run, and tell one that is torn from one that merely cannot be read."""

import argparse
import collections
import contextlib
import datetime
import functools
import os
import pathlib
import pickle
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, ParamSpec, TypeVar

import numpy as np
import torch
from fsspec.implementations.local import LocalFileSystem

from ddpx import storage
from ddpx.errors import DDPXError, os_errors_as
from ddpx.storage import secrets

P = ParamSpec("P")
T = TypeVar("T")
KEY = "ddpx"
FORMAT_VERSION = 2
# In ddpx's section: the tensors that are to be read from a base model. Only these make a checkpoint format 2.
LEFT_OUT = "left_out"
Path = str | os.PathLike[str] | storage.Remote

_ZIP, _PICKLE = b"PK\x03\x04", "/data.pkl"
_NAME_LENGTH, _NAME_START = slice(26, 28), 30
# For all that is not a tensor's data, which has no limit.
_MOST_PICKLE_GIB = 2
# These are only records. The module that resumes was made with its own.
RECORDS = ("hyper_parameters", "datamodule_hyper_parameters")


class TornError(DDPXError):
    """The file's own bytes show that it is a checkpoint which was cut short or damaged."""


class MissingError(DDPXError, FileNotFoundError):
    """Also a FileNotFoundError, which is what code written for Lightning catches."""


def load_errors(path: Path) -> contextlib.AbstractContextManager[None]:
    return os_errors_as(f"Cannot load the checkpoint {path}")


def plain_data() -> list[Any]:
    """What modules and callbacks commonly save, and `weights_only=True` may load. None of it runs code."""
    numbers = {type(np.dtype(code)) for code in "?bhilqBHILQefdFDUS"}
    arrays = np.dtype, np.ndarray, np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]
    times = datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone
    others = argparse.Namespace, range, slice, frozenset
    paths = [
        (cls, f"{module}.{cls.__name__}")
        for cls in (pathlib.PosixPath, pathlib.PurePosixPath)
        for module in ("pathlib", "pathlib._local")  # Python 3.13 alone saves the latter.
    ]
    containers = collections.defaultdict, dict, list, int, float
    return [*numbers, *arrays, *times, *others, *paths, *containers]


def allowing_plain_data() -> contextlib.AbstractContextManager[Any]:
    """Allow `plain_data()` in a block. torch forgets its list afterwards, so only new types are on it."""
    known = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([each for each in plain_data() if each not in known])


class _Unloaded:
    """Stands in for a class or function that `weights_only=True` refuses, and for what it would make."""

    name = ""

    def __new__(cls, *args: Any) -> Any:
        module, _, attribute = cls.name.rpartition(".")
        real = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
        if attribute == "getattr":  # How a nested class is named. torch calls only what it was told of.
            return cls
        # torch appends to lists alone. The first item marks this one as a stand-in.
        is_list = isinstance(real, type) and issubclass(real, list | collections.deque)
        return [cls] if is_list else super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def _first_unloaded(value: Any) -> str | None:
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, _Unloaded) or (isinstance(item, type) and issubclass(item, _Unloaded)):
            return item.name
        if id(item) in seen or isinstance(item, type):
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            waiting += [*item, *item.values()]
        elif isinstance(item, list | tuple | set):
            waiting += item
        waiting += getattr(item, "__dict__", {}).values()
    return None


def _annealing_schedules(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """torch's `SWALR` saves a function that its constructor chooses. Lightning's SWA callback has one."""
    callbacks = [each for each in checkpoint.get("callbacks", {}).values() if isinstance(each, dict)]
    states = [*checkpoint.get("lr_schedulers", ()), *(each.get("scheduler_state") for each in callbacks)]
    found = {id(each): each for each in states if isinstance(each, dict) and "anneal_func" in each}
    return list(found.values())


def _load_safely(file: BinaryIO, path: Path, is_mapped: bool) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    stand_ins: list[Any] = [(type("Unloaded", (_Unloaded,), {"name": name}), name) for name in names]
    file.seek(0)
    with torch.serialization.safe_globals(stand_ins):
        checkpoint = torch.load(file.name if is_mapped else file, "cpu", weights_only=True, mmap=is_mapped)
    if not names or not isinstance(checkpoint, dict):
        return checkpoint
    for key in RECORDS & checkpoint.keys():
        record = checkpoint[key] if isinstance(checkpoint[key], dict) else {}
        checkpoint[key] = {name: value for name, value in record.items() if not _first_unloaded(value)}
    if isinstance(checkpoint.get("hparams_type"), type):
        del checkpoint["hparams_type"]
    for state in _annealing_schedules(checkpoint):
        del state["anneal_func"]
    for key, value in checkpoint.items():
        if name := _first_unloaded(value):
            raise _unsafe(path, f"{name}, under {key!r}")
    return checkpoint


def _unsafe(path: Path, what: str) -> DDPXError:
    return DDPXError(
        f"The checkpoint {path} holds objects that weights_only=True does not load ({what}). If you trust "
        "the file, name their class to torch.serialization.add_safe_globals, or pass weights_only=False."
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Open a checkpoint, and turn any failure in the block into an error that names the cause."""
    foreign = DDPXError(f"{path} is no checkpoint at all: torch.save did not write it.")
    file = None
    try:
        source = storage.at(path)
        with source.open() if isinstance(source, storage.Remote) else LocalFileSystem().open(source) as file:
            if not _ZIP.startswith((head := file.read(1024))[:4]):
                raise foreign
            yield file
    except DDPXError:
        raise
    except pickle.UnpicklingError as error:
        raise _unsafe(path, "in a form that it cannot pass over") from error
    except Exception as error:
        # zipfile reports a failure to read as a bad file.
        causes = error, error.__context__, getattr(getattr(file, "raw", None), "failure", None)
        failure = next((each for each in causes if isinstance(each, OSError)), None)
        if failure is None and isinstance(error, zipfile.BadZipFile):
            name_end = _NAME_START + int.from_bytes(head[_NAME_LENGTH], "little")
            if len(head) >= name_end and not head[:name_end].endswith(_PICKLE.encode()):
                raise foreign from error
            raise TornError(f"The checkpoint {path} is truncated or damaged ({error}).") from error
        if isinstance(failure, FileNotFoundError):
            raise MissingError(f"Cannot load the checkpoint {path}: there is no such file.") from error
        raise DDPXError(f"Cannot load the checkpoint {path}: {failure or error}.") from failure or error


def _again_if_replaced(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        return storage.again_if_replaced(lambda: function(*args, **kwargs))

    return retrying


def _pickled_part(file: BinaryIO, path: Path) -> bytes:
    """The archive's pickle, which is small and describes every tensor in it."""
    archive = zipfile.ZipFile(file)
    part = next((each for each in archive.infolist() if each.filename.endswith(_PICKLE)), None)
    if part is None:
        raise zipfile.BadZipFile(f"it lists no {_PICKLE[1:]}")
    if part.file_size > _MOST_PICKLE_GIB * 2**30:
        raise DDPXError(f"{path} holds over {_MOST_PICKLE_GIB} GiB outside tensors, which is too much.")
    return archive.read(part)


@_again_if_replaced
def require_state_dict(path: Path) -> None:
    """Refuse a file of other tensors before they are read."""
    with _opened(path) as file:
        if b"state_dict" not in _pickled_part(file, path):
            raise DDPXError(f"{path} is not a Lightning checkpoint: it has no state_dict.")


def check_sums(file: BinaryIO) -> None:
    try:
        archive = zipfile.ZipFile(file)
        # torch would leave the tensor of a part that is marked as a folder unfilled.
        folders = (
            each.filename for each in archive.infolist() if each.external_attr & 0x10 and each.file_size
        )
        damaged = next(folders, None) or archive.testzip()
    except (ValueError, EOFError, RuntimeError, OverflowError, zlib.error) as error:
        raise zipfile.BadZipFile(f"bad header: {error}") from error
    if damaged:
        raise zipfile.BadZipFile(f"bad checksum in {damaged}")


def _load(file: BinaryIO, path: Path, weights_only: bool, is_mapped: bool = False) -> dict[str, Any]:
    file.seek(0)
    if weights_only:
        checkpoint = _load_safely(file, path, is_mapped)
    else:
        checkpoint = torch.load(file, "cpu", weights_only=False)
    if not isinstance(checkpoint, dict):
        raise DDPXError(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint.")
    if (version := checkpoint.get(KEY, {}).get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise DDPXError(
            f"The checkpoint {path} has ddpx format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade ddpx."
        )
    if "callbacks" in checkpoint:
        checkpoint["callbacks"] = secrets.restored(checkpoint["callbacks"])
    return checkpoint


@_again_if_replaced
def read(path: Path, weights_only: bool = True, may_map: bool = False) -> dict[str, Any]:
    """With `may_map`, the tensors stay on the disk until they are used."""
    with _opened(path) as file, contextlib.ExitStack() as stack:
        _pickled_part(file, path)
        if storage.is_url(path):  # Fetched once, for two passes.
            file.seek(0)
            fetched = stack.enter_context(tempfile.NamedTemporaryFile(prefix="ddpx-"))
            shutil.copyfileobj(file, fetched)
            fetched.flush()
            file = stack.enter_context(open(fetched.name, "rb"))
        check_sums(file)
        return _load(file, path, weights_only, may_map)


def is_folder(path: Path) -> bool:
    """A sharded checkpoint is a folder, and any other is a file."""
    with load_errors(path):
        return storage.at(path).is_dir()


@_again_if_replaced
def read_outline(path: Path) -> dict[str, Any]:
    """The checkpoint with tensors that hold nothing."""
    require_state_dict(path)
    with _opened(path) as file, torch.serialization.skip_data():
        return _load(file, path, weights_only=True)
