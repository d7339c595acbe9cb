"""Hide the keys from which a secret is interpolated, as `task.password` in `db://me:${task.password}@host`.

The key and what refers to it may be in different files or arguments, so only a composed config shows them.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Iterator
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ddpx.cli.config import hiding, schema
from ddpx.errors import redacted_setting
from ddpx.storage import secrets
from ddpx.storage.secrets import OPTIONS, Key


def _leaves(config: DictConfig) -> dict[Key, Any]:
    """The unresolved values that could be secrets."""
    found: dict[Key, Any] = {}
    secrets.map_leaves(OmegaConf.to_container(config), lambda leaf, key: found.setdefault(key, leaf))
    return {key: leaf for key, leaf in found.items() if key and type(leaf) in secrets.TYPES}


def _slot(config: DictConfig, key: Key) -> tuple[Any, Any]:
    """The container that holds the key, and its name or index there."""
    parent: Any = config
    for name in key[:-1]:
        parent = parent[int(name) if isinstance(parent, ListConfig) else name]
    return parent, int(key[-1]) if isinstance(parent, ListConfig) else key[-1]


def _resolved(config: DictConfig, key: Key, text: Any) -> str:
    """`text` as it resolves at `key`. What cannot be resolved yet, such as the run's folder, is left out."""

    def resolve(interpolation: re.Match[str]) -> str:
        with contextlib.suppress(OmegaConfBaseException):
            parent, name = _slot(config, key)
            try:
                parent[name] = interpolation[0]
                return str(parent[name])
            finally:
                parent[name] = text
        return ""

    return hiding.INTERPOLATION.sub(resolve, str(text))


def _referred_to(key: Key, leaves: dict[Key, Any], seen: set[Key]) -> Iterator[Key]:
    """The keys that this one's interpolations may read, directly or through others."""
    interpolations = " ".join(hiding.INTERPOLATION.findall(str(leaves[key])))
    for dots, dotted in re.findall(r"[{:,]\s*(?!secret:|oc\.\w+:)(\.*)([^\s${}:,'\"]+)", interpolations):
        start = key[: -len(dots)] if dots else ()
        named = (*start, *re.findall(r"[^.\[\]]+", dotted))
        for other in leaves.keys() - seen:
            if other[: len(named)] == named[: len(other)] and other not in seen:
                seen.add(other)
                yield other
                yield from _referred_to(other, leaves, seen)


def _is_for_users_code(key: Key, leaves: dict[Key, Any]) -> bool:
    """ddpx's own settings, such as `seed`, stay as they are, since only other code is given secrets back."""
    targets = (leaves.get((*key[:length], "_target_")) for length in reversed(range(len(key))))
    target = next(filter(None, targets), "ddpx.")
    return key[-1] != "_target_" and not str(target).startswith("ddpx.") and target not in schema.TARGETS


def _secret_texts(text: str) -> list[str]:
    """The parts of its URLs' secrets that are not hidden yet."""
    found: list[str] = []
    redacted_setting(text, lambda secret: found.append(secret) or secret)  # type: ignore[func-returns-value]
    return [part for secret in found for part in secrets.MARK.split(secret)[::2] if part]


def _secret_keys(composed: DictConfig) -> set[Key]:
    config, leaves, found = functools.cache(lambda: copy.deepcopy(composed)), _leaves(composed), set()
    for key in (key for key, leaf in leaves.items() if "${" in str(leaf)):
        sources = [each for each in _referred_to(key, leaves, {key}) if _is_for_users_code(each, leaves)]
        if OPTIONS in key:
            found |= {key, *sources}
        elif sources and (parts := _secret_texts(_resolved(config(), key, leaves[key]))):
            for source in sources:
                value = _resolved(config(), source, leaves[source])
                if value and any(value in part or part in value for part in parts):
                    found.add(source)
    return found


class HidingLoader(ConfigLoaderImpl):
    """Hydra composes all that it prints, saves or runs through this."""

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        load = functools.partial(super().load_configuration, config_name)
        config = load(overrides, *args, **kwargs)
        jobs = [load(each, *args, **kwargs) for each in self._jobs_with_each_choice(overrides)]
        keys = {key for each in (config, *jobs) for key in _secret_keys(each)}
        if keys and (hidden := [hiding.at_keys(each, keys) for each in overrides]) != overrides:
            config = load(hidden, *args, **kwargs)
        for key in keys & _leaves(config).keys():
            with contextlib.suppress(OmegaConfBaseException):  # It is reported when the job resolves it.
                parent, name = _slot(config, key)
                if type(parent[name]) in secrets.TYPES:
                    parent[name] = hiding.reference(parent[name])
        return config

    def _jobs_with_each_choice(self, overrides: list[str]) -> Iterator[list[str]]:
        """A sweep's own config lacks what it varies, though its record holds those overrides."""
        choices = {
            index: [f"{each.get_key_element()}={value}" for value in each.sweep_string_iterator()]
            for index, each in enumerate(OverridesParser.create(self).parse_overrides(overrides))
            if each.is_discrete_sweep()
        }
        first = [(choices.get(index) or [each])[0] for index, each in enumerate(overrides)]
        for index, of_key in choices.items():
            for choice in of_key:
                yield [*first[:index], choice, *first[index + 1 :]]
