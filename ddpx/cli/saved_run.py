"""Find a finished run's checkpoint and config from the arguments of a command that takes `run=`."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from omegaconf import OmegaConf

from ddpx import storage
from ddpx.cli import supervise
from ddpx.cli.config import compose, hiding, overrides
from ddpx.cli.config.overrides import nested
from ddpx.cli.sweeps import sweep
from ddpx.errors import DDPXError
from ddpx.storage import secrets

MODEL_CONFIG = "model_config"
_NAMED = (None, "best", "last", "final")


def _marked(argument: str) -> Any:
    """An override's value, with marks for the secrets. `${oc.env:NAME}` may give one, as in training."""
    hiding.register()
    with compose.plain_errors():
        value = overrides.parse(overrides.quoted(hiding.in_argument(argument))).value()
        resolved: Any = OmegaConf.to_container(OmegaConf.create([value]), resolve=True)
    return secrets.hidden_settings(resolved[0], tuple(overrides.key_of(argument).split(".")))


def split_arguments(given: Sequence[str], keys: Sequence[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """The command's own `keys`, whose values stay text, and all other overrides."""
    own: dict[str, str] = {}
    others: dict[str, Any] = {}
    for argument in given:
        key, equals, value = argument.partition("=")
        if not equals or not value or key.startswith(("-", "~")):
            raise DDPXError(f"Cannot read the argument {argument!r}. Write KEY=VALUE, or see --help.")
        if key in keys:
            own[key] = value[1:-1] if value[0] == value[-1] and value[0] in "'\"" else value
        else:
            others[overrides.key_of(argument)] = _marked(argument)
    own = secrets.hidden_settings(secrets.unnumbered(own))
    if any(map(storage.is_url, own.values())):  # The run cannot be read without them.
        options = nested({key: others.pop(key) for key in list(others) if key.startswith(secrets.OPTIONS)})
        storage.configure(own.values(), options.get(secrets.OPTIONS, {}))
    return own, others


@dataclass(frozen=True)
class SavedRun:
    checkpoint: storage.Place
    # None for a checkpoint that was taken out of its run's folder.
    folder: storage.Place | None

    @classmethod
    def find(cls, run: str | None, checkpoint: str | None) -> "SavedRun":
        if run is None and checkpoint in _NAMED:
            raise DDPXError("Name the run's folder with run=FOLDER, or a checkpoint with checkpoint=PATH.")
        folder = storage.at(run) if run else None
        if folder is not None and not (folder / "config.yaml").exists():
            if (folder := sweep.best_job(folder, by_best=checkpoint == "best")) is None:
                raise DDPXError(
                    f"run={run} has no config.yaml, so it is no run's folder, and it is no sweep's."
                )
            print(f"The sweep's best job is {folder}.", file=sys.stderr)
        if folder is not None and checkpoint in _NAMED:
            default = (
                "final" if checkpoint is None and (folder / "checkpoints/final.ckpt").exists() else "last"
            )
            path = folder / "checkpoints" / f"{checkpoint or default}.ckpt"
        else:
            path = storage.at(checkpoint)
        path = path if isinstance(path, storage.Remote) else path.absolute()
        if not path.exists():
            raise DDPXError(f"There is no checkpoint {path}.")
        if folder is None and path.parent.name == "checkpoints":
            with contextlib.suppress(PermissionError):  # A signed URL opens the checkpoint alone.
                folder = path.parent.parent if (path.parent.parent / "config.yaml").exists() else None
        return cls(path, folder)

    def config(self) -> dict[str, Any] | None:
        """The run's config. Secrets that an earlier release saved in it are hidden, and can be used."""
        return secrets.hidden_settings(secrets.unnumbered(self._stored_config()))

    def _stored_config(self) -> dict[str, Any] | None:
        if self.folder is not None:
            try:
                return yaml.safe_load((self.folder / "config.yaml").read_bytes())
            except yaml.YAMLError as error:
                raise DDPXError(f"{self.folder / 'config.yaml'} is damaged: {error}") from error
        settings = self.own_config()
        return settings and {"callbacks": {}} | settings

    @functools.cached_property
    def section(self) -> dict[str, Any]:
        """ddpx's own part of the checkpoint."""
        from ddpx.checkpoint import finding, reading  # Imports torch.

        with reading.allowing_plain_data():
            return finding.outline_of(self.checkpoint).get(reading.KEY, {})

    def own_config(self) -> dict[str, Any] | None:
        """The config that the checkpoint was trained with, which a later resume may have changed."""
        settings = self.section.get("settings")
        if not settings:
            return None
        return secrets.hidden_settings(secrets.unnumbered(nested(json.loads(settings)["config"])))

    def model_config(self) -> storage.Place | None:
        """`gpt_text` runs of the first releases have these files in `model/`, beside the weights."""
        folders = [self.folder / name for name in (MODEL_CONFIG, "model")] if self.folder else []
        return next(filter(storage.children, folders), None)

    def classes(self) -> list[str] | None:
        from ddpx.weights import record  # Imports torch.

        try:
            section = self.section
        except DDPXError:  # It may need the user's classes. The ranks have those, and name any other fault.
            section = {}
        return record.of_checkpoint(section, self.checkpoint, self.model_config()).classes


def run_command(command: Callable[[Sequence[str]], None], given: Sequence[str] | None, usage: Any) -> int:
    given = sys.argv[1:] if given is None else given
    if {"-h", "--help"} & set(given):
        print(usage)
        return 0
    return supervise.exit_status(lambda: command(given))
