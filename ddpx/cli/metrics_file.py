"""The run's `metrics.csv`. Lightning's CSVLogger deletes the file when a run resumes."""

import csv
import io
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from ddpx.cli.csv_text import as_text
from ddpx.cli.run_folder import write_whole


class MetricsFile(Logger):
    """Each row is on disk once it is logged. Rows of steps that a resumed run takes again are dropped."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._path = folder / "metrics.csv"
        self._columns: list[str] = []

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

    @rank_zero_only
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        row = {"step": step or 0} | {as_text(name): float(value) for name, value in metrics.items()}
        if "epoch" in row:
            row["epoch"] = int(row["epoch"])
        if not self._columns:
            self._rewrite([old for old in self._rows() if int(old["step"]) < row["step"]] + [row])
        elif row.keys() - self._columns:
            self._rewrite([*self._rows(), row])
        else:
            with open(self._path, "a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)

    def _rows(self) -> list[dict[str, Any]]:
        text = self._path.read_text(encoding="utf-8") if self._path.exists() else ""
        # A kill may have cut the last line short.
        return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])))

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = ["step", *sorted({name for row in rows for name in row} - {"step"})]
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        write_whole(self._path, text.getvalue())
