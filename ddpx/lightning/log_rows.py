"""Cut files of metrics back to the rows that a run had logged when its checkpoint was made."""

import contextlib
import csv
import io
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter

from ddpx import storage
from ddpx.lightning.internals import Loops
from ddpx.patches import Changes


@runtime_checkable
class RowLog(Protocol):
    def rows_name(self) -> str:
        """A name for the file, which is the same in a resumed run that goes on in it."""

    def count_rows(self) -> int: ...

    def keep_rows(self, is_kept: Callable[[int], bool]) -> None:
        """Drop the rows whose number, from 0, fails this test."""


def read_rows(file: storage.Place) -> list[dict[str, Any]]:
    """The complete rows of a CSV file, if there is one. A kill may have cut the last line short."""
    text = file.read_bytes().decode() if file.exists() else ""
    return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])))


def write_rows(file: storage.Place, columns: list[str], rows: list[dict[str, Any]]) -> None:
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    storage.write(file, text.getvalue().encode(errors="backslashreplace"))


def filled_columns(rows: list[dict[str, Any]]) -> list[str]:
    return sorted({name for row in rows for name, value in row.items() if value != ""})


class _LightningsFile:
    """A `CSVLogger`'s file. The logger would delete it before it is known whether the run resumes."""

    def __init__(self, loops: Loops, logger: CSVLogger) -> None:
        self._is_new = logger._experiment is None
        with Changes() as changes:
            changes.set(ExperimentWriter, "_check_log_dir_exists", lambda _: None)
            self._writer: Any = logger.experiment
        self._file = storage.at(self._writer.metrics_file_path)
        self._count = 0 if self._is_new else len(self._rows())
        loops.wrap(self._writer, "log_metrics", self._log)

    def _log(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._count += 1
        stock(*args, **kwargs)

    def _rows(self) -> list[dict[str, Any]]:
        return read_rows(self._file) + self._writer.metrics

    def open(self, is_resuming: bool) -> None:
        writer, is_new, self._is_new = self._writer, self._is_new, False
        if is_new and is_resuming:
            self.keep_rows(lambda _: True)
        elif is_new:
            writer._check_log_dir_exists()

    def rows_name(self) -> str:
        return self._writer._fs._strip_protocol(self._writer.metrics_file_path)

    def count_rows(self) -> int:
        return self._count

    def keep_rows(self, is_kept: Callable[[int], bool]) -> None:
        rows = [row for number, row in enumerate(self._rows()) if is_kept(number)]
        self._writer.metrics, self._writer.metrics_keys, self._count = [], filled_columns(rows), len(rows)
        if rows:
            write_rows(self._file, self._writer.metrics_keys, rows)
        else:
            self._file.unlink(missing_ok=True)


class Rows:
    """The rows of all the Trainer's loggers that can drop rows. Only the first rank writes any."""

    def __init__(self, loops: Loops, is_first_rank: bool) -> None:
        loggers = loops.trainer.loggers if is_first_rank else []
        self._files = [_LightningsFile(loops, each) for each in loggers if isinstance(each, CSVLogger)]
        self._logs: list[RowLog] = [*self._files, *(each for each in loggers if isinstance(each, RowLog))]
        # Where each stretch of rows to drop begins and, once it has, ends.
        self._unscheduled: list[list[dict[str, int]]] = []

    def open(self, is_resuming: bool) -> None:
        for file in self._files:
            file.open(is_resuming)

    def _counts(self) -> dict[str, int]:
        return {log.rows_name(): log.count_rows() for log in self._logs}

    @contextlib.contextmanager
    def unscheduled(self) -> Iterator[None]:
        """A resumed run drops the rows that are logged meanwhile."""
        self._unscheduled.append(stretch := [self._counts()])
        yield
        stretch.append(self._counts())

    def keep_all_so_far(self) -> None:
        self._unscheduled = []

    def state(self) -> dict[str, Any]:
        counts = self._counts()
        stretches = [[*stretch, counts][:2] for stretch in self._unscheduled]
        return {
            name: {"count": count, "dropped": [[start[name], end[name]] for start, end in stretches]}
            for name, count in counts.items()
        }

    def restore(self, state: dict[str, Any], keeps_unscheduled: bool) -> None:
        for log in self._logs:
            if (saved := state.get(log.rows_name())) is not None:
                dropped = [] if keeps_unscheduled else [range(*each) for each in saved["dropped"]]
                log.keep_rows(set(range(saved["count"])).difference(*dropped).__contains__)
