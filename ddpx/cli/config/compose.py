"""From overrides to a checked config, with Hydra's errors put in plain words."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import hydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ddpx.cli.config import arguments, recipe_files
from ddpx.cli.config.checks import check, suggestion
from ddpx.cli.config.overrides import key_of
from ddpx.cli.config.schema import REMOVED, Config
from ddpx.errors import DDPXError
from ddpx.host.imports import check_installed
from ddpx.storage import secrets

MODULE = "ddpx.conf"
_PRETRAINED_IMAGES = "ddpx.recipes.pretrained.image_classifier"


def load(overrides: Sequence[str]) -> Config:
    """Compose and check a config as `ddpx.train` does, but with no run folder and no look at the hardware."""
    recipe_files.register()
    with plain_errors(), hydra.initialize_config_module(MODULE, version_base="1.3"):
        composed = hydra.compose("config", list(map(arguments.as_override, overrides)))
        composed.logger = {}  # Loggers refer to the run folder.
        return resolve(composed, overrides)


def _start_pretrained(composed: DictConfig, overrides: Sequence[str]) -> None:
    """`model.pretrained` names the model, in the place of the one that a shipped option describes."""
    model = composed.get("model") or {}
    target, name = str(model.get("_target_")), model.get("pretrained")
    if "pretrained" not in model or not target.startswith("ddpx.recipes.") or target == _PRETRAINED_IMAGES:
        return
    with open_dict(composed), open_dict(model):  # type: ignore[arg-type]
        del model["pretrained"]
        if name is None or name is False:
            return
        keys = set(map(key_of, overrides))
        if not target.startswith("ddpx.recipes.models."):
            replaced = ["name"] if name is not True else []
            model.update(dict.fromkeys(replaced, name))
        else:
            if name is True or re.fullmatch(r"DEFAULT|IMAGENET1K_\w+", str(name)):
                if "name" not in model:
                    raise DDPXError(
                        f"model.pretrained={name} needs a torchvision model, as in model=resnet18."
                    )
                name = f"{model['name']}:{'DEFAULT' if name is True else name}"
            elif "model" in keys and model.get("name") != name:
                raise DDPXError(f"model.pretrained={name} names the model. Leave model= out.")
            replaced = list(model)
            composed.model = {"_target_": _PRETRAINED_IMAGES, "pretrained": name}
    if ignored := [key for key in replaced if f"model.{key}" in keys]:
        raise DDPXError(f"model.{ignored[0]} has no effect on model.pretrained={name}. Leave it out.")


def resolve(composed: DictConfig, overrides: Sequence[str] = ()) -> Config:
    with plain_errors():
        _start_pretrained(composed, overrides)
        values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    values.pop("rehearsal", None)
    return check(secrets.hidden_settings(values))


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
        check_installed("optuna", "sweep", needed_by="This sweep")
        check_installed("submitit", "sweep", needed_by="This sweep")
    options = error.options or []
    message = f"{group}={option} does not exist.{suggestion(option, options)}"
    if options:
        message += f" The options are {', '.join(options)}."
    return message + (" For a recipe of your own, give its path, with .yaml." if group == "recipe" else "")


def _bad_key(error: Exception) -> str:
    if removed := next((key for key in REMOVED if f"'{key}'" in str(error)), None):
        return REMOVED[removed]
    cause = error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.parent_node is not None:
        overridden = re.match(r"Could not override '(.*)'", str(error))
        key = overridden[1] if overridden else cause.full_key
        return f"{key} is not a key.{suggestion(str(cause.key), map(str, cause.parent_node))}"
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {str(error).splitlines()[0]}"
    return "\n".join(str(part).strip() for part in (error, cause) if part is not None)
