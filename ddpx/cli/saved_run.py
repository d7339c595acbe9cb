"""Find a finished run's checkpoint and config from the arguments of `ddpx.evaluate` or `ddpx.export`."""

import contextlib
import json
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from ddpx import storage
from ddpx.cli import arguments, compose, hiding
from ddpx.cli.supervise import Stopped
from ddpx.errors import DDPXError
from ddpx.storage import secrets

MODEL_CONFIG, MODEL_RECORD, MODEL_RECORD_VERSION = "model_config", "ddpx.json", 1


def _marked(key: str, value: Any) -> Any:
    """Marks for the secrets, which `${oc.env:NAME}` may give here as it does in training."""
    is_option = secrets.OPTIONS in key.split(".")

    def resolve(leaf: Any, is_option: bool) -> Any:
        if isinstance(leaf, str) and (is_option or "://" in leaf):
            return OmegaConf.create({"value": leaf}).value
        return leaf

    hiding.register()
    return secrets.hidden(secrets.map_leaves(value, resolve, is_option), is_option)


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
            continue
        if secrets.OPTIONS in key or "://" in value:  # Such a value may be beyond Hydra's grammar.
            argument = hiding.in_argument(argument)
        with compose.plain_errors():
            parsed = OverridesParser.create().parse_override(arguments.quoted(argument)).value()
            others[key.lstrip("+")] = _marked(key.lstrip("+"), parsed)
    own = secrets.hidden(secrets.unnumbered(own))
    if any(map(storage.is_url, own.values())):  # The run cannot be read without them.
        options = nested({key: others.pop(key) for key in list(others) if key.startswith(secrets.OPTIONS)})
        storage.configure(own.values(), options.get(secrets.OPTIONS, {}))
    return own, others


def nested(dotted: dict[str, Any], into: dict[str, Any] | None = None) -> dict[str, Any]:
    values = {} if into is None else into
    for key, value in dotted.items():
        *parents, last = key.split(".")
        section = values
        for name in parents:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[last] = value
    return values


@dataclass(frozen=True)
class SavedRun:
    checkpoint: storage.Place
    # None for a checkpoint that was taken out of its run's folder.
    home: storage.Place | None

    @classmethod
    def find(cls, run: str | None, checkpoint: str | None) -> "SavedRun":
        if run is None and checkpoint in (None, "best", "last"):
            raise DDPXError("Name the run's folder with run=FOLDER, or a checkpoint with checkpoint=PATH.")
        home = storage.at(run) if run else None
        if home is not None and not (home / "config.yaml").exists():
            raise DDPXError(f"run={run} has no config.yaml, so it is no run's folder.")
        is_named = home is not None and checkpoint in (None, "best", "last")
        place = (
            home / "checkpoints" / f"{checkpoint or 'last'}.ckpt"
            if home and is_named
            else storage.at(checkpoint)
        )
        place = place if isinstance(place, storage.Remote) else place.absolute()
        if not place.exists():
            raise DDPXError(f"There is no checkpoint {place}.")
        if home is None and place.parent.name == "checkpoints":
            with contextlib.suppress(PermissionError):  # A signed URL opens the checkpoint alone.
                home = place.parent.parent if (place.parent.parent / "config.yaml").exists() else None
        return cls(place, home)

    def config(self) -> dict[str, Any] | None:
        """An earlier release saved the secrets of URLs, and those still serve."""
        return secrets.hidden(secrets.unnumbered(self._stored_config()))

    def _stored_config(self) -> dict[str, Any] | None:
        if self.home is not None:
            try:
                return yaml.safe_load((self.home / "config.yaml").read_bytes())
            except yaml.YAMLError as error:
                raise DDPXError(f"{self.home / 'config.yaml'} is damaged: {error}") from error
        from ddpx.checkpoint.finding import outline_of  # Imports torch.

        settings = outline_of(self.checkpoint).get("ddpx", {}).get("settings")
        return settings and {"callbacks": {}} | nested(json.loads(settings)["config"])

    def model_files(self) -> list[storage.Place]:
        """`gpt_text` runs of the first releases have them in `model/`, beside the weights."""
        folders = [self.home / name for name in (MODEL_CONFIG, "model")] if self.home else []
        files = next(filter(None, map(storage.children, folders)), [])
        return [file for file in files if ".safetensors" not in file.name and file.is_file()]

    def model_record(self) -> dict[str, Any]:
        records = [json.loads(file.read_bytes()) for file in self.model_files() if file.name == MODEL_RECORD]
        if records and records[0]["format_version"] > MODEL_RECORD_VERSION:
            raise DDPXError(f"A newer release wrote {self.home}/{MODEL_CONFIG}. Upgrade ddpx.")
        return records[0] if records else {}


def run_command(command: Callable[[Sequence[str]], None], given: Sequence[str] | None, usage: Any) -> int:
    given = sys.argv[1:] if given is None else given
    try:
        print(usage) if {"-h", "--help"} & set(given) else command(given)
    except (DDPXError, OSError) as error:
        print(secrets.scrubbed(f"error: {error}"), file=sys.stderr)
        return 1
    except Stopped as stop:
        return 128 + stop.number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
