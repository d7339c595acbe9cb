"""Which split each file of a folder is in, by the rules of Hugging Face's `datasets`."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import yaml
from fsspec.utils import glob_translate

from ddpx.errors import DDPXError
from ddpx.host.imports import require

TRAIN, VAL, TEST = "train", "val", "test"


def _rules() -> Any:
    return require("datasets.data_files", "data")


def usual_name(split: object) -> str:
    """`val` for `dev` or `validation`, and so on. Any other name stays."""
    given, usual = str(split), {"train": TRAIN, "validation": VAL, "test": TEST}
    found = (usual[str(name)] for name, words in _rules().SPLIT_KEYWORDS.items() if given.lower() in words)
    return next(found, given)


def _matcher(names: Iterable[str]) -> Callable[[str], list[str]]:
    """In any letter case. `datasets` would list the store again for each of its patterns."""
    lowered = {name.lower(): name for name in names}

    def matching(pattern: str) -> list[str]:
        matches = re.compile(glob_translate(posixpath.normpath(pattern).lower())).match
        return [name for each, name in lowered.items() if matches(each)]

    return matching


def _by_patterns(names: Collection[str], patterns: dict[str, list[str]]) -> dict[str, str]:
    """A file that is in several splits is never trained on."""
    matching = _matcher(names)
    order = {TRAIN: 0, VAL: 1, TEST: 3}
    splits = sorted(patterns, key=lambda split: order.get(usual_name(split), 2))
    return {
        name: usual_name(split) for split in splits for each in patterns[split] for name in matching(each)
    }


def by_names(names: Collection[str]) -> dict[str, str]:
    """The split of each path that has one. If none is named for training, all that have no name are."""
    if not names:
        return {}
    matching = _matcher(names)
    patterns = _rules()._get_data_files_patterns(lambda pattern: [each.lower() for each in matching(pattern)])
    found = _by_patterns(names, patterns)
    return dict.fromkeys(names, TRAIN) | found if set(found.values()) <= {VAL, TEST} else found


def is_named_for_a_split(name: str) -> bool:
    rules, matching = _rules(), _matcher([name])
    tables = rules.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, rules.DEFAULT_PATTERNS_SPLIT_IN_FILENAME
    return any(matching(each) for table in tables for patterns in table.values() for each in patterns)


def by_card(names: Collection[str], card: str, where: str, subset: str | None) -> dict[str, str]:
    """As `by_names`, unless the front matter of the data set's README.md, `card`, lists the files."""
    try:
        described = (
            require("huggingface_hub", "data").DatasetCard(card).data if card.startswith("---") else {}
        )
        configs = require("datasets.utils.metadata", "data").MetadataConfigs.from_dataset_card_data(described)
        chosen = subset or configs.get_default_config_name()
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise DDPXError(f"The README.md of {where} is no valid data set card: {error}") from error
    if not configs and not subset:
        return by_names(names)
    if chosen not in configs:
        raise DDPXError(
            f"Set data.subset to one of the subsets of {where}: {', '.join(configs) or 'it has none'}."
        )
    folder = posixpath.normpath(configs[chosen].get("data_dir") or ".") + "/"
    folder = folder.removeprefix("./")
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    if (listed := configs[chosen].get("data_files")) is None:
        found = by_names(inside)
    else:
        found = _by_patterns(inside, _rules().sanitize_patterns(listed))
    return {folder + name: split for name, split in found.items()}
