"""Lightning's plugin for checkpoint files."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO

from ddpx import storage
from ddpx.checkpoint import finding, writing
from ddpx.checkpoint.reading import Path


class AtomicCheckpointIO(CheckpointIO):
    """With `in_background`, one write runs at a time, and its failure is raised by the next call."""

    def __init__(self, in_background: bool = False) -> None:
        self._storage_options: dict[str, Any] = {}  # By bucket.
        self._in_background = in_background
        self._worker: concurrent.futures.ThreadPoolExecutor | None = None
        self._last: concurrent.futures.Future[None] | None = None

    def locate(self, path: Path, storage_options: Any = None) -> storage.Place:
        """Lightning passes options to a save alone. They serve the same store's loads and removals too."""
        store = "/".join(str(path).split("/")[:3])
        if storage_options:
            self._storage_options[store] = storage_options
        return storage.at(path, self._storage_options.get(store))

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        self.wait()
        target = self.locate(path, storage_options)
        self._submit(lambda: writing.write(writing.versioned(checkpoint), target))

    def save_parts(self, begin: Callable[[], Callable[[], None]]) -> None:
        """Every rank calls this. `begin` takes what is to be saved, and returns what writes it."""
        self.wait()
        self._submit(begin())

    def remove_checkpoint(self, path: Path) -> None:
        self._submit(lambda: writing.remove(self.locate(path)))

    def load_checkpoint(
        self, path: Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self.wait()
        return finding.load(self.locate(path), weights_only is not False)

    def raise_if_failed(self) -> None:
        if self._last is not None and self._last.done():
            self.wait()

    def wait(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def teardown(self) -> None:
        # A save after training has no later call to report its failure, so it is made at once.
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.shutdown()
        self.wait()

    def start(self) -> None:
        if self._in_background and self._worker is None:
            self._worker = concurrent.futures.ThreadPoolExecutor(1, "ddpx-checkpoint")

    def _submit(self, task: Callable[[], None]) -> None:
        if self._worker is None:
            task()
            return
        earlier = self._last

        def unless_earlier_failed() -> None:
            # An old checkpoint goes only once the new one is whole.
            if earlier is not None:
                earlier.result()
            task()

        self._last = self._worker.submit(unless_earlier_failed)
