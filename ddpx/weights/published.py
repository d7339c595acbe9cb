"""Convert between a transformers model's weights in memory and as they are published, one group at a time.

transformers renames, splits and fuses tensors as it loads and saves them. Its rules work on a whole state
dict. They run here on the meta device first, which shows what each result needs.
"""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ddpx.checkpoint.weights import Stored, Weights
from ddpx.host.imports import require
from ddpx.weights.models import bare_name

Tensors = dict[str, Tensor]


def skeleton(folder: Path, architecture: str | None) -> Any:
    """The model of the folder's `config.json` on the meta device. None unless transformers has its class."""
    if architecture is None:
        return None
    transformers = require("transformers", "text")
    if (kind := getattr(transformers, architecture, None)) is None:
        return None
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        return kind._from_config(config)


def architecture_of(model: Any) -> str | None:
    """The name of its class, if that is transformers' own."""
    return type(model).__name__ if type(model).__module__.startswith("transformers.models.") else None


class _Origins(TorchDispatchMode):
    """Notes from which of the named tensors each result comes."""

    def __init__(self, named: Tensors) -> None:
        super().__init__()
        self._known = {id(tensor): (tensor, {name}) for name, tensor in named.items()}

    def of(self, value: Any) -> set[str]:
        return self._known.get(id(value), (None, set()))[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        names = set().union(*map(self.of, tree_leaves((args, kwargs))))
        self._known |= {id(each): (each, names) for each in tree_leaves(result) if isinstance(each, Tensor)}
        return result


def _lazily(convert: Callable[[Tensors], Tensors], stored: Weights) -> Weights:
    given = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in stored.items()}
    unchanged = {id(tensor): stored[name] for name, tensor in given.items()}
    with _Origins(given) as origins:
        results = convert(dict(given))

    @functools.lru_cache(maxsize=1)
    def group(names: frozenset[str]) -> Tensors:
        return convert({name: stored[name].read() for name in names})

    def of(name: str, like: Tensor) -> Stored:
        needed = frozenset(origins.of(like))
        return Stored(tuple(like.shape), like.dtype, lambda: group(needed)[name])

    return {name: unchanged.get(id(like)) or of(name, like) for name, like in results.items()}


def as_published(stored: Weights, model: Any) -> Weights:
    """As `save_pretrained` writes them."""
    from transformers.core_model_loading import revert_weight_conversion

    return _lazily(functools.partial(revert_weight_conversion, model), stored)


def as_in_memory(stored: Weights, model: Any) -> Weights:
    """As `from_pretrained` reads them. What the model has no place for keeps its name."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    wanted = {bare_name(name): each for name, each in model.state_dict(keep_vars=True).items()}

    def convert(tensors: Tensors) -> Tensors:
        rules = get_model_conversion_mapping(model)
        renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        results, groups = {}, {}
        for name in sorted(tensors, key=loading.dot_natural_key):
            new, pattern = loading.rename_source_key(
                name, renamings, converters, model.base_model_prefix, wanted
            )
            if new not in wanted or pattern is None:
                results[new if new in wanted else name] = tensors[name]
                continue
            if new not in groups:
                groups[new] = copy.deepcopy(by_pattern[pattern])
            groups[new].add_tensor(new, name, pattern, tensors[name])
        for first, converter in groups.items():
            made = converter.convert(first, model=model, config=model.config)
            results |= {name: each[0] if isinstance(each, list) else each for name, each in made.items()}
        return results

    return _lazily(convert, stored)


def without_tied_copies(stored: Weights, model: Any) -> Weights | None:
    """None if two that the model would tie have different values, as after merging an adapter into one."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    ties = {copy: original for copy, original in ties.items() if copy in stored and original in stored}
    if not all(torch.equal(stored[copy].read(), stored[original].read()) for copy, original in ties.items()):
        return None
    return {name: each for name, each in stored.items() if name not in ties}
