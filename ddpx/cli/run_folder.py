"""The files of one run, which the command, the job and the sweep table share."""

import json
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ddpx.cli.checks import check
from ddpx.cli.schema import Config

SUMMARY_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def error(self) -> Path:
        return self.path / "error.txt"

    def remember_records(self) -> Callable[[], None]:
        """Return a call that puts the config and summary back, unless a checkpoint was saved meanwhile."""

        def saved() -> dict[Path, int]:
            return {path: path.lstat().st_mtime_ns for path in self.checkpoints.glob("*.ckpt")}

        before, paths = saved(), (self.path / "config.yaml", self.summary)
        texts = {path: path.read_text(encoding="utf-8") for path in paths if path.exists()}

        def put_back() -> None:
            if before and saved() == before:
                for path, text in texts.items():
                    write_whole(path, text)

        return put_back

    def write_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)
        write_whole(self.path / "config.yaml", text)

    def read_config(self) -> Config:
        return check(yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8")))

    def write_summary(self, **fields: Any) -> None:
        fields = {"format_version": SUMMARY_VERSION, **fields}
        # JSON has no NaN or infinity: a round trip turns them into null.
        strict = json.loads(json.dumps(fields), parse_constant=lambda name: None)
        write_whole(self.summary, json.dumps(strict, indent=2) + "\n")

    def read_summary(self) -> dict[str, Any]:
        return json.loads(self.summary.read_text(encoding="utf-8"))

    def write_error(self, message: str) -> None:
        """Record why the job failed. The first cause stands: other ranks' failures follow from it."""
        if not self.error.exists():
            write_whole(self.error, message + "\n")

    def read_error(self) -> str | None:
        return self.error.read_text(encoding="utf-8").strip() if self.error.exists() else None


def write_whole(path: Path, text: str) -> None:
    """Replace a file at once: under torchrun, one rank reads while another writes."""
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    unfinished.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    os.replace(unfinished, path)
