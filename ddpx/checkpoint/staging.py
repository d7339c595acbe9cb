"""The staging folder of a sharded checkpoint, which is published once every rank has written its files."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ddpx import storage
from ddpx.checkpoint import writing
from ddpx.checkpoint.folder_format import LATEST
from ddpx.storage import Remote, atomic


class OnDisk:
    """A hidden folder, which is renamed."""

    poll_seconds = 0.01

    def __init__(self, target: Path, token: str) -> None:
        self._target = target.absolute()
        self._folder = self._target.with_name(atomic.staging_name(target.name, is_unique=False))
        self.markers = self._folder / token

    def open(self) -> None:
        atomic.remove(self._folder)
        self.markers.mkdir(parents=True)

    @contextlib.contextmanager
    def adding(self) -> Iterator[Path]:
        yield self._folder

    def publish(self) -> None:
        shutil.rmtree(self.markers)
        writing.earlier_parts(self._target)
        atomic.replace(self._folder, self._target)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class AtUrl:
    """A store cannot rename, so a save goes to a subfolder, whose name is then written to `latest`."""

    poll_seconds = 0.2

    def __init__(self, target: Remote, token: str) -> None:
        self._target, self._folder = target, target / token
        self.markers = self._folder / "notes"
        self._may_be_published = False

    def open(self) -> None:
        writing.earlier_parts(self._target)
        storage.write(self.markers / "open", b"")

    @contextlib.contextmanager
    def adding(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="ddpx-") as staged:
            yield Path(staged)
            for file in Path(staged).iterdir():
                (self._folder / file.name).upload(file)

    def publish(self) -> None:
        self._may_be_published = True  # A write that reports a failure may have taken effect.
        storage.write(self._target / LATEST, self._folder.name.encode())
        if self._target.is_file():  # A checkpoint of one file had the name.
            self._target.unlink()
        for part in [self.markers, *writing.earlier_parts(self._target)]:
            if part.name not in (LATEST, self._folder.name):
                storage.remove_tree(part)

    def discard(self) -> None:
        if not self._may_be_published:
            with contextlib.suppress(OSError):
                storage.remove_tree(self._folder)


StagingFolder = OnDisk | AtUrl


def staging_folder(target: storage.Place, token: str) -> StagingFolder:
    return AtUrl(target, token) if isinstance(target, Remote) else OnDisk(target, token)
