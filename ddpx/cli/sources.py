"""The options that `conf/` does not hold: users' recipe files, and torchvision's classifiers."""

import functools
import importlib.util
import io
import re
from pathlib import Path

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ddpx.errors import DDPXError
from ddpx.recipes.text_files import read_pieces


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
    return recipe


@functools.cache
def torchvision_classifiers() -> list[str]:
    """Read from torchvision's source, since importing it would import torch."""
    package = importlib.util.find_spec("torchvision")
    assert package is not None and package.origin is not None
    files = Path(package.origin).with_name("models").glob("*.py")
    registered = re.compile(r"^@register_model\(\).*?^def (\w+)", re.MULTILINE | re.DOTALL)
    return sorted(name for file in files for name in registered.findall(file.read_text(encoding="utf-8")))


class _Options(ConfigSource):
    """Serves `recipe=PATH.yaml` and `model=TORCHVISION_NAME`.

    Hydra's file source reads only UTF-8 from a group's own folder, and its ConfigStore is copied whole at
    each look-up, which 80 models would slow by a second.
    """

    @staticmethod
    def scheme() -> str:
        return "ddpx"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path == "model"

    def is_config(self, config_path: str) -> bool:
        group, _, option = config_path.partition("/")
        if group == "recipe":
            return recipe_file(option) is not None
        return group == "model" and option in torchvision_classifiers()

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, option = config_path.partition("/")
        if path := recipe_file(option):
            config, package = read_recipe(path), "_global_"
        else:
            model = {"_target_": "ddpx.recipes.models.torchvision_classifier", "name": option}
            config, package = OmegaConf.create(model), group
        return ConfigResult(provider=self.provider, path=option, config=config, header={"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        wanted = config_path == "model" and results_filter != ObjectType.GROUP
        return torchvision_classifiers() if wanted else []


class _SearchOptions(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.prepend(provider="ddpx", path=f"{_Options.scheme()}://")


def register() -> None:
    Plugins.instance().register(_Options)
    Plugins.instance().register(_SearchOptions)
