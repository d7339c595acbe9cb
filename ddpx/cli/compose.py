"""From overrides to a checked config, with Hydra's errors put in plain words."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import hydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ddpx.cli import sources
from ddpx.cli.checks import check, require, suggestion
from ddpx.cli.schema import Config
from ddpx.errors import DDPXError

MODULE = "ddpx.conf"


def load(overrides: Sequence[str]) -> Config:
    """Compose and check a config as `ddpx.train` does, but with no run folder and no look at the hardware."""
    sources.register()
    with plain_errors(), hydra.initialize_config_module(MODULE, version_base="1.3"):
        composed = hydra.compose("config", list(overrides))
        composed.logger = {}  # Loggers refer to the run folder.
        return resolve(composed)


def resolve(composed: DictConfig) -> Config:
    with plain_errors():
        values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    values.pop("rehearsal", None)
    strategy = values.get("strategy")
    if (
        isinstance(strategy, dict)
        and "replay" in strategy
        and OmegaConf.is_interpolation(composed.strategy, "replay")
    ):
        # `pure_steps` allows replay, and does not ask the eager back end for it.
        strategy["replay"] = strategy.get("backend") != "eager" and (strategy["replay"] or "auto")
    return check(values)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise DDPXError(_missing_option(error)) from error
    except OverrideParseException as error:
        raise DDPXError(
            f"Cannot read the argument {error.override!r}. Write KEY=VALUE, and put a value that holds "
            "punctuation or accents in quotes that the shell keeps: \"KEY='VALUE'\"."
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        raise DDPXError(_bad_key(error)) from error


def _missing_option(error: MissingConfigException) -> str:
    if not error.missing_cfg_file or "/" not in error.missing_cfg_file:
        return str(error).split("\n\nConfig search path")[0]
    group, _, option = error.missing_cfg_file.rpartition("/")
    if group.startswith("hydra/"):
        require("optuna", "sweep", needed_by="sweep")
        require("submitit", "sweep", needed_by="sweep")
    options = error.options or []
    message = f"{group}={option} does not exist.{suggestion(option, options)}"
    if options:
        message += f" The options are {', '.join(options)}."
    return message + (" For a recipe of your own, give its path, with .yaml." if group == "recipe" else "")


def _bad_key(error: Exception) -> str:
    cause = error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.parent_node is not None:
        overridden = re.match(r"Could not override '(.*)'", str(error))
        key = overridden[1] if overridden else cause.full_key
        return f"{key} is not a key.{suggestion(str(cause.key), map(str, cause.parent_node))}"
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {str(error).splitlines()[0]}"
    return "\n".join(str(part).strip() for part in (error, cause) if part is not None)
