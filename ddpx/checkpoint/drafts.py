"""Where a sharded checkpoint's files lie until all are there, and how they then take its name."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ddpx import storage
from ddpx.checkpoint import writing
from ddpx.checkpoint.folder_format import LATEST
from ddpx.storage import Remote


class OnDisk:
    """A hidden folder, which is renamed."""

    poll_seconds = 0.01

    def __init__(self, target: Path, token: str) -> None:
        self._target = target.absolute()
        self._folder = self._target.with_name(f".{target.name}.partial")
        self.notes = self._folder / token

    def open(self) -> None:
        self.discard() if self._folder.is_dir() else self._folder.unlink(missing_ok=True)
        self.notes.mkdir(parents=True)

    @contextlib.contextmanager
    def adding(self) -> Iterator[Path]:
        yield self._folder

    def publish(self) -> None:
        shutil.rmtree(self.notes)
        writing.replace(self._folder, self._target)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class AtUrl:
    """A store cannot rename, so a save goes to a subfolder, whose name is then written to `latest`."""

    poll_seconds = 0.2

    def __init__(self, target: Remote, token: str) -> None:
        self._target, self._folder = target, target / token
        self.notes = self._folder / "notes"
        self._may_count = False

    def open(self) -> None:
        writing.earlier_parts(self._target)
        storage.write(self.notes / "open", b"")

    @contextlib.contextmanager
    def adding(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="ddpx-") as staged:
            yield Path(staged)
            for file in Path(staged).iterdir():
                (self._folder / file.name).upload(file)

    def publish(self) -> None:
        self._may_count = True  # A write that reports a failure may have taken effect.
        storage.write(self._target / LATEST, self._folder.name.encode())
        if self._target.is_file():  # A checkpoint of one file had the name.
            self._target.unlink()
        for part in [self.notes, *writing.earlier_parts(self._target)]:
            if part.name not in (LATEST, self._folder.name):
                storage.remove_tree(part)

    def discard(self) -> None:
        if not self._may_count:
            with contextlib.suppress(OSError):
                storage.remove_tree(self._folder)


Draft = OnDisk | AtUrl


def draft_of(target: storage.Place, token: str) -> Draft:
    return AtUrl(target, token) if isinstance(target, Remote) else OnDisk(target, token)
