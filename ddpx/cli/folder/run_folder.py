"""The files of one run, which the command, the job and the sweep table share.

A run works in a folder on its host. If it has a `run_dir` elsewhere, checkpoints go straight there, and the
other files are copied there as the run goes.
"""

import base64
import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ddpx import storage
from ddpx.cli.config.checks import check, upgraded
from ddpx.cli.config.schema import Config
from ddpx.errors import os_errors_as
from ddpx.storage import secrets

SUMMARY_VERSION = 1
_CONFIG = "DDPX_JOB_CONFIG"
# What a resumed run adds to.
_CONTINUED = ("metrics.csv", "tracking.json")


class RunFolder:
    def __init__(self, path: Path, run_dir: str | None = None) -> None:
        self.path, self.run_dir = path, storage.at(run_dir or path)
        self.is_remote = self.run_dir != path
        self.checkpoints = self.run_dir / "checkpoints"
        self.config, self.summary, self.error = (
            path / "config.yaml",
            path / "summary.json",
            path / "error.txt",
        )
        # `ddpx.evaluate` leaves this in a temporary folder, for the job's ranks.
        self.evaluation_request = path / "evaluate.json"
        # The time and size of each file when it was last uploaded.
        self._uploaded: dict[Path, tuple[int, int]] = {}

    def has_checkpoint(self) -> bool:
        with os_errors_as(f"Cannot list the checkpoints in {self.checkpoints}"):
            return any(each.name.endswith(".ckpt") for each in storage.children(self.checkpoints))

    def download_records(self) -> None:
        for name in _CONTINUED if self.is_remote else ():
            with os_errors_as(f"Cannot read {self.run_dir / name}"), contextlib.suppress(FileNotFoundError):
                storage.copy(self.run_dir / name, self.path / name)

    def upload_error(self) -> None:
        """Upload `error.txt` alone, since on any host but the first the other files are out of date."""
        if self.is_remote:
            with contextlib.suppress(OSError):
                storage.copy(self.error, self.run_dir / self.error.name)

    def upload(self, has_saved: bool = True) -> None:
        """Upload what has changed. Until this run has saved, an earlier one's config and summary stand."""
        if not self.is_remote:
            return
        with os_errors_as(f"Cannot write to run_dir={self.run_dir}"):
            for file in sorted(self.path.rglob("*"), key=lambda file: file == self.summary):
                name = file.relative_to(self.path)
                is_hidden = any(part.startswith(".") for part in name.parts)
                if is_hidden or file.is_symlink() or not file.is_file():
                    continue
                state = file.stat().st_mtime_ns, file.stat().st_size
                if self._uploaded.get(file) != state and (has_saved or file != self.config):
                    storage.copy(file, self.run_dir / str(name))
                    self._uploaded[file] = state
            for file in (self.summary, self.error) if has_saved else ():
                if not file.exists():
                    (self.run_dir / file.name).unlink(missing_ok=True)

    def remember_records(self) -> Callable[[], None]:
        """Return a call that puts the config and summary back, unless a checkpoint was saved meanwhile."""

        def saved() -> dict[Path, int]:
            return {path: path.lstat().st_mtime_ns for path in (self.path / "checkpoints").glob("*.ckpt")}

        before, paths = saved(), (self.config, self.summary)
        texts = {path: path.read_text(encoding="utf-8") for path in paths if path.exists()}

        def put_back() -> None:
            if before and saved() == before:
                for path, text in texts.items():
                    write_whole(path, text)

        return put_back

    def write_config(self, config: Config) -> None:
        write_whole(self.config, _as_yaml(config))

    def read_config(self) -> Config:
        if passed := os.environ.get(_CONFIG):
            return check(yaml.safe_load(zlib.decompress(base64.b64decode(passed))))
        return check(upgraded(yaml.safe_load(self.config.read_text(encoding="utf-8"))))

    def write_summary(self, **fields: Any) -> None:
        write_json(self.summary, {"format_version": SUMMARY_VERSION, **fields})

    def read_summary(self) -> dict[str, Any]:
        return json.loads(self.summary.read_text(encoding="utf-8"))

    def write_error(self, message: str) -> None:
        """Record why the job failed. The first cause stands: other ranks' failures follow from it."""
        if not self.error.exists():
            write_whole(self.error, secrets.scrubbed(message) + "\n")

    def read_error(self) -> str | None:
        return self.error.read_text(encoding="utf-8").strip() if self.error.exists() else None


def kept_name(file: storage.Place) -> Any:
    """The first free `NAME.kept-N`, for a file that this run would otherwise overwrite."""
    names = (file.parent / f"{file.name}.kept-{number}" for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _as_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def as_environment(config: Config) -> dict[str, str]:
    """The variable for `read_config`, where `config.yaml` is another process's to write."""
    packed = zlib.compress(_as_yaml(config).encode(errors="backslashreplace"))
    return {_CONFIG: base64.b64encode(packed).decode()}


def write_whole(path: storage.Place, text: str) -> None:
    """Replace a file at once: under torchrun, one rank reads while another writes."""
    storage.write(path, text.encode(errors="backslashreplace"))


def plain_json(values: Any) -> Any:
    """JSON has no NaN or infinity: a round trip turns them into null."""
    return json.loads(json.dumps(values), parse_constant=lambda name: None)


def write_json(path: storage.Place, values: dict[str, Any]) -> None:
    write_whole(path, json.dumps(plain_json(values), indent=2) + "\n")
