"""The files of one run, which the command, the job and the sweep table share.

A run works in a folder on its host. If it has a `run_dir` elsewhere, checkpoints go straight there, and the
other files are copied there as the run goes.
"""

import base64
import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ddpx import storage
from ddpx.cli.config.checks import check, upgraded
from ddpx.cli.config.schema import Config
from ddpx.errors import DDPXError
from ddpx.storage import secrets

SUMMARY_VERSION = 1
_CONFIG = "DDPX_JOB_CONFIG"
# What a resumed run adds to.
_CONTINUED = ("metrics.csv", "tracking.json")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    run_dir: str | None = None
    _copied: dict[Path, tuple[int, int]] = field(default_factory=dict, compare=False)

    @property
    def home(self) -> storage.Place:
        return storage.at(self.run_dir or self.path)

    @property
    def checkpoints(self) -> storage.Place:
        return self.home / "checkpoints"

    def has_checkpoint(self) -> bool:
        try:
            return any(each.name.endswith(".ckpt") for each in storage.children(self.checkpoints))
        except OSError as error:
            raise DDPXError(f"Cannot list the checkpoints in {self.checkpoints}: {error}.") from error

    def fetch_records(self) -> None:
        for name in _CONTINUED if self.home != self.path else ():
            try:
                storage.copy(self.home / name, self.path / name)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise DDPXError(f"Cannot read {self.home / name}: {error}.") from error

    def send_error_home(self) -> None:
        """And nothing else: on any host but the first, the other files are out of date."""
        if self.home != self.path:
            with contextlib.suppress(OSError):
                storage.copy(self.error, self.home / self.error.name)

    @contextlib.contextmanager
    def _writing_home(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DDPXError(f"Cannot write to run_dir={self.home}: {error}.") from error

    def send_home(self, has_saved: bool = True) -> None:
        """Copy what has changed. Until this run has saved, an earlier one's config and summary stand."""
        if (home := self.home) == self.path:
            return
        with self._writing_home():
            for file in sorted(self.path.rglob("*"), key=lambda file: file == self.summary):
                name = file.relative_to(self.path)
                is_own = (
                    file.is_file()
                    and not file.is_symlink()
                    and not any(part[0] == "." for part in name.parts)
                )
                if is_own and (has_saved or str(name) != "config.yaml"):
                    state = file.stat().st_mtime_ns, file.stat().st_size
                    if self._copied.get(file) != state:
                        storage.copy(file, home / str(name))
                        self._copied[file] = state
            for file in (self.summary, self.error) if has_saved else ():
                if not file.exists():
                    (home / file.name).unlink(missing_ok=True)

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def error(self) -> Path:
        return self.path / "error.txt"

    @property
    def evaluation_request(self) -> Path:
        """`ddpx.evaluate` leaves this in a temporary folder, for the job's ranks."""
        return self.path / "evaluate.json"

    def remember_records(self) -> Callable[[], None]:
        """Return a call that puts the config and summary back, unless a checkpoint was saved meanwhile."""

        def saved() -> dict[Path, int]:
            return {path: path.lstat().st_mtime_ns for path in (self.path / "checkpoints").glob("*.ckpt")}

        before, paths = saved(), (self.path / "config.yaml", self.summary)
        texts = {path: path.read_text(encoding="utf-8") for path in paths if path.exists()}

        def put_back() -> None:
            if before and saved() == before:
                for path, text in texts.items():
                    write_whole(path, text)

        return put_back

    def write_config(self, config: Config) -> None:
        write_whole(self.path / "config.yaml", _as_yaml(config))

    def read_config(self) -> Config:
        if passed := os.environ.get(_CONFIG):
            return check(yaml.safe_load(zlib.decompress(base64.b64decode(passed))))
        return check(upgraded(yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))))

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


def _as_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def passing_on(config: Config) -> dict[str, str]:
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
