"""Collect what `predict_step` returns on every rank, and write a row for each sample in the data's order."""

import csv
import io
import json
from collections.abc import Mapping
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from ddpx import storage
from ddpx.cli.folder.csv_text import as_text
from ddpx.cli.folder.run_folder import plain_json
from ddpx.collectives import job
from ddpx.errors import DDPXError


def _rows(output: Any) -> list[dict[str, Any]]:
    if isinstance(output, tuple):
        output = {f"prediction_{index}": each for index, each in enumerate(output)}
    named = output if isinstance(output, Mapping) else {"prediction": output}
    listed = lambda each: each.tolist() if hasattr(each, "tolist") else each  # noqa: E731
    columns = {str(name): listed(each) for name, each in named.items()}
    lengths = {len(each) if isinstance(each, list) else None for each in columns.values()}
    if len(lengths) != 1 or None in lengths:
        raise DDPXError(
            "predict_step must return a tensor or list with a row for each sample, or a dict of such."
        )
    return [dict(zip(columns, map(listed, row), strict=True)) for row in zip(*columns.values(), strict=True)]


class Predictions(BasePredictionWriter):
    _CSV_ENCODING = "utf-8"

    def __init__(self, target: storage.Place) -> None:
        super().__init__("batch")
        self._target = target
        self._rows: list[tuple[int, int, dict[str, Any]]] = []

    def write_on_batch_end(
        self, trainer: Trainer, module: LightningModule, output: Any, indexes: Any, batch: Any, *numbers: int
    ) -> None:  # type: ignore[override]
        rows = _rows(output)
        if not indexes and trainer.world_size > 1:
            raise DDPXError("This loader does not say which samples a batch holds. Set trainer.devices=1.")
        indexes = indexes or range(len(self._rows), len(self._rows) + len(rows))
        if len(indexes) != len(rows):
            raise DDPXError(f"predict_step returned {len(rows)} rows for a batch of {len(indexes)} samples.")
        self._rows += [(numbers[1], int(index), row) for index, row in zip(indexes, rows, strict=True)]

    def _as_written(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return rows

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        parts = job.current().world.gather_objects(self._rows, "collecting the predictions")
        if not trainer.is_global_zero:
            return
        ordered = sorted((each for part in parts for each in part), key=lambda each: each[:2])
        rows = self._as_written([{"index": index, **row} for _, index, row in ordered])
        is_csv = self._target.name.lower().endswith(".csv")
        with storage.writing(self._target) as file:
            # A file's name need not be valid UTF-8.
            text = io.TextIOWrapper(file, self._CSV_ENCODING if is_csv else "utf-8", "backslashreplace", "")
            if is_csv:
                columns = list(dict.fromkeys(name for row in rows for name in row))
                cell = lambda value: json.dumps(value) if isinstance(value, list | dict) else as_text(value)  # noqa: E731
                csv.writer(text).writerow(map(as_text, columns))
                csv.writer(text).writerows([cell(row.get(name)) for name in columns] for row in rows)
            else:
                text.writelines(json.dumps(plain_json(row), ensure_ascii=False) + "\n" for row in rows)
            text.detach()


class NamedPredictions(Predictions):
    """Of samples with no labels. Each row says where its sample is from, and names its class."""

    # Without the mark, Excel garbles accents.
    _CSV_ENCODING = "utf-8-sig"

    def __init__(
        self, target: storage.Place, origins: list[dict[str, Any]], classes: list[str] | None
    ) -> None:
        super().__init__(target)
        self._origins, self._classes = origins, classes

    def _as_written(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Rows beyond the origins are of samples that were repeated to give each replica one."""
        named = [{"index": row["index"]} | each | row for each, row in zip(self._origins, rows, strict=False)]
        for row in named:
            row.pop("label", None)  # It only fills the batch's place for one.
            if self._classes and type(row.get("prediction")) is int:
                row["prediction"] = self._classes[row["prediction"]]
        return named
