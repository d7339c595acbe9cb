"""The options that `conf/` does not hold: users' recipe files, and torchvision's classifiers."""

import io
from pathlib import Path
from typing import Any

import yaml
from hydra._internal import hydra
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ddpx.cli.config import hiding, secret_keys
from ddpx.data.text_files import read_pieces
from ddpx.errors import DDPXError

_GROUPS = ("model", "data", "optimizer", "scheduler", "strategy", "logger", "debug")


def recipe_file(choice: str) -> Path | None:
    """The file that `recipe=CHOICE` names, or None for a shipped recipe."""
    return Path(choice).expanduser() if choice.lower().endswith((".yaml", ".yml")) else None


def read_recipe(path: Path) -> DictConfig:
    text = io.StringIO("".join(read_pieces(path)))
    text.name = str(path)  # YAML's errors quote it.
    try:
        recipe = OmegaConf.load(text)
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise DDPXError(f"{path} is not a valid recipe: {' '.join(str(error).split())}") from error
    if not recipe:
        raise DDPXError(f"{path} is empty.")
    if not isinstance(recipe, DictConfig):
        raise DDPXError(f"{path} holds a list, but a recipe is a mapping of keys to values.")
    values: Any = OmegaConf.to_container(recipe)
    if "defaults" in values:
        values["defaults"] = _defaults(values["defaults"], path)
    for group in _GROUPS:
        if isinstance(values.get(group), str) and "${" not in values[group]:
            raise DDPXError(f"{path} has `{group}: {values[group]}`. {_how_to_choose(group, values[group])}")
    return OmegaConf.create(hiding.referring(_nested(values, path)))


def _how_to_choose(group: str, option: Any) -> str:
    return f"To choose an option of that group, write `defaults: [override /{group}: {option}]`."


def _defaults(given: Any, path: Path) -> list[Any]:
    """Hydra wants a list, even of one."""
    entries = [] if given is None else given
    if isinstance(entries, dict):
        entries = [{key: value} for key, value in entries.items()]
    elif not isinstance(entries, list):
        entries = [entries]
    for entry in entries:
        if not isinstance(entry, str | dict):
            raise DDPXError(f"{path} has {entry!r} in its defaults, which names no recipe or option.")
        for key, option in entry.items() if isinstance(entry, dict) else ():
            group = str(key).removeprefix("override ").removeprefix("/")
            if group in (*_GROUPS, "device") and key != f"override /{group}":
                raise DDPXError(f"{path} has the default `{key}: {option}`. {_how_to_choose(group, option)}")
    return entries


def _nested(values: dict[Any, Any], path: Path) -> dict[Any, Any]:
    """`optimizer.lr: 0.5` means what it does as an override. Deeper down, a dot may be part of a name."""
    for dotted in [key for key in values if "." in str(key)]:
        *parents, last = str(dotted).split(".")
        section = values
        for name in parents:
            section = section.setdefault(name, {}) if isinstance(section, dict) else None
        if not isinstance(section, dict) or last in section:
            raise DDPXError(f"{path} sets {dotted} twice: by that name, and under {parents[0]}.")
        section[last] = values.pop(dotted)
    return values


def _torchvision_classifiers() -> list[str]:
    from torchvision import models

    return models.list_models(module=models)


class _Options(ConfigSource):
    """Serves `recipe=PATH.yaml` under the path `recipe`, and `model=TORCHVISION_NAME` under `model`.

    Hydra's file source reads only UTF-8 from a group's own folder, and its ConfigStore is copied whole at
    each look-up, which 80 models would slow by a second.
    """

    @staticmethod
    def scheme() -> str:
        return "ddpx"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path == self.path == "model"

    def is_config(self, config_path: str) -> bool:
        group, _, option = config_path.partition("/")
        if group != self.path:
            return False
        return recipe_file(option) is not None if group == "recipe" else option in _torchvision_classifiers()

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, option = config_path.partition("/")
        if path := recipe_file(option):
            config, package = read_recipe(path), "_global_"
        else:
            model = {"_target_": "ddpx.recipes.models.torchvision_classifier", "name": option}
            config, package = OmegaConf.create(model), group
        return ConfigResult(provider=self.provider, path=option, config=config, header={"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        wanted = self.is_group(config_path) and results_filter != ObjectType.GROUP
        return _torchvision_classifiers() if wanted else []


class _SearchOptions(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.prepend(provider="ddpx", path=f"{_Options.scheme()}://recipe")
        # Last, so that torch is imported only for a model that `conf/` lacks.
        search_path.append(provider="ddpx", path=f"{_Options.scheme()}://model")


class _Files(FileConfigSource):
    """Those of `--config-dir`, whose secrets Hydra must not see either."""

    def load_config(self, config_path: str) -> ConfigResult:
        loaded = super().load_config(config_path)
        values = OmegaConf.to_container(loaded.config)
        if (hidden := hiding.referring(values, tuple(config_path.split("/")[:-1]))) != values:
            loaded.config = OmegaConf.create(hidden)
        return loaded


_Files.__name__ = FileConfigSource.__name__  # Hydra registers its own again, and allows that by this name.


def register() -> None:
    hiding.register()
    Plugins.instance().register(_Options)
    Plugins.instance().register(_SearchOptions)
    SourcesRegistry.instance().types[_Files.scheme()] = _Files
    hydra.ConfigLoaderImpl = secret_keys.HidingLoader  # type: ignore[misc]
