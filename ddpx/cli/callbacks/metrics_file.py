"""The run's `metrics.csv`. Lightning's CSVLogger deletes the file when a run resumes."""

import csv
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from ddpx import storage
from ddpx.cli.folder.csv_text import as_text
from ddpx.cli.folder.run_folder import kept_name
from ddpx.lightning.log_rows import filled_columns, read_rows, write_rows

Row = dict[str, Any]


class MetricsFile(Logger):
    """Each row is on disk once it is logged.

    The first one replaces what the file holds beyond the run's checkpoint, which with no checkpoint is all.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._path = folder / "metrics.csv"
        self._columns: list[str] = []
        self._count = 0
        self._keep: Callable[[list[Row]], list[Row]] = lambda rows: []
        self._copies_before_dropping = True

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run's `config.yaml` holds them."""

    def resume_after(self, steps: int, is_latest_checkpoint: bool) -> None:
        """For a checkpoint that does not say how many rows there were. `keep_rows` overrules this."""

        def is_earlier(row: Row) -> bool:
            # A row with no epoch has a step of another count, such as validation's batches.
            return not row.get("epoch") or int(row["step"]) < steps

        self._keep = lambda rows: list(itertools.takewhile(is_earlier, rows))
        self._copies_before_dropping = not is_latest_checkpoint

    def rows_name(self) -> str:
        return self._path.name

    def count_rows(self) -> int:
        return self._count if self._columns else len(self._keep(read_rows(self._path)))

    def keep_rows(self, is_kept: Callable[[int], bool]) -> None:
        self._keep = lambda rows: [row for number, row in enumerate(rows) if is_kept(number)]

    @rank_zero_only
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        row = {"step": step or 0} | {as_text(name): float(value) for name, value in metrics.items()}
        if "epoch" in row:
            row["epoch"] = int(row["epoch"])
        if not self._columns:
            self._rewrite([*self._kept_rows(), row])
        elif row.keys() - self._columns:
            self._rewrite([*read_rows(self._path), row])
        else:
            with open(self._path, "a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            self._count += 1

    def _kept_rows(self) -> list[Row]:
        kept = self._keep(rows := read_rows(self._path))
        if len(kept) < len(rows) and self._copies_before_dropping:
            storage.copy(self._path, copy := kept_name(self._path))
            print(
                f"This run does not go on from the end of {self._path}, which is kept as {copy.name}.",
                file=sys.stderr,
            )
        return kept

    def _rewrite(self, rows: list[Row]) -> None:
        self._count = len(rows)
        self._columns = ["step", *(name for name in filled_columns(rows) if name != "step")]
        write_rows(self._path, self._columns, rows)
